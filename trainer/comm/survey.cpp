#include "trainer/comm/survey.h"

#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>

#include "io/json.h"
#include "io/log.h"
#include "trainer/device/gpus.h"
#include "trainer/plan/calibration.h"
#include "trainer/plan/machine.h"
#include "trainer/plan/offload_folder.h"

namespace ballast {
namespace {

std::vector<Json> gather(const World& world, const Json& own) {
  std::vector<Json> all;
  for (const std::string& text : world.all_gather(own.dump())) all.push_back(Json::parse(text));
  return all;
}

// What each rank of this rank's node gives, in their order.
template <typename T>
std::vector<T> gather_on_node(const World& world, const std::vector<RankHost>& hosts, const T& own) {
  const std::vector<Json> all = gather(world, own);
  std::vector<T> found;
  for (size_t rank = 0; rank < hosts.size(); ++rank)
    if (hosts[rank].node == hosts[world.rank()].node) found.push_back(all[rank].get<T>());
  return found;
}

std::vector<RankHost> survey_hosts(const World& world) {
  std::vector<RankHost> hosts;
  std::map<int, int> node_of_first_rank;
  for (const Json& report : gather(world, {world.first_rank_of_node(), usable_host_memory()})) {
    const auto node = node_of_first_rank.try_emplace(report[0].get<int>(), static_cast<int>(node_of_first_rank.size()));
    hosts.push_back({.node = node.first->second, .node_memory = report[1].get<int64_t>()});
  }
  // Each rank counts its own threads, as its environment may differ from the others'.
  const std::vector<Json> counts =
      gather(world, thread_count(allowed_cpus(), gather_on_node(world, hosts, allowed_cpus())));
  for (size_t rank = 0; rank < hosts.size(); ++rank) hosts[rank].threads = counts[rank].get<int>();
  return hosts;
}

// Returns each rank's problem with its folder.
std::vector<std::string> add_disks(const World& world, const Config& config, std::vector<RankHost>& hosts) {
  if (config.hardware.offload_folder.empty()) return {};
  const OffloadRoom own = offload_room(config);
  const std::vector<Json> rooms = gather(world, own.bytes);
  for (size_t rank = 0; rank < hosts.size(); ++rank) hosts[rank].node_disk = rooms[rank].get<int64_t>();
  return world.all_gather(own.problem);
}

bool may_share_gpus() {
  const char* setting = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  return setting != nullptr && std::string_view(setting) == "1";
}

// Returns this rank's.
int add_gpus(const World& world, const Config& config, std::vector<RankHost>& hosts) {
  std::vector<Gpu> visible;
  world.agree([&] {
    try {
      visible = visible_gpus();
    } catch (const InputError& reason) {
      refuse_gpus(config, reason.what());
    }
  });
  std::vector<std::string> ids(visible.size());
  std::ranges::transform(visible, ids.begin(), &Gpu::id);
  const std::vector<std::optional<int>> chosen = assign_gpus(gather_on_node(world, hosts, ids), may_share_gpus());
  const auto place =
      std::ranges::count(std::span(hosts).first(world.rank()), hosts[world.rank()].node, &RankHost::node);
  Gpu own;
  world.agree([&] {
    if (!chosen[place])
      throw InputError(
          "{}: this node has {} ranks, and other ranks have the {} GPUs that this one sees. Start one rank "
          "for each GPU, or set NCCL_MULTI_RANK_GPU_ENABLE=1 to share them.",
          text_of(config.file), chosen.size(), visible.size());
    own = visible[*chosen[place]];
    own.free_bytes = open_gpu(*chosen[place]) + cuda_context_bytes;
  });
  if (world.size() == 1 && visible.size() > 1)
    log::info("Using 1 of {0} GPUs: `ballast launch` starts a rank for each", visible.size());

  const std::vector<Json> all = gather(world, {own.id, own.name, own.capability, own.total_bytes, own.free_bytes});
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    const Json& it = all[rank];
    hosts[rank].gpu = {it[0].get<std::string>(), it[1].get<std::string>(), it[2].get<int>(), it[3].get<int64_t>(),
                       it[4].get<int64_t>()};
  }
  return *chosen[place];
}

bool may_shard_by_node(const Config& config, const Hardware& hardware) {
  return hardware.node_memory.size() > 1 && config.tuning.sharding.value_or(Sharding::node) == Sharding::node;
}

// The plan counts NCCL's memory as a part of the job, so that is added to what is free now.
void add_nccl(const World& world, const GpuLinks& links, int gpu, std::vector<RankHost>& hosts) {
  const int64_t free_bytes = open_gpu(gpu) + cuda_context_bytes + links.all_bytes + links.node_bytes;
  const std::vector<Json> all = gather(world, {free_bytes, links.all_bytes, links.node_bytes});
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    hosts[rank].gpu->free_bytes = all[rank][0].get<int64_t>();
    hosts[rank].nccl = {all[rank][1].get<int64_t>(), all[rank][2].get<int64_t>()};
  }
}

}  // namespace

void Survey::blame_lost_disks(const World& world) const {
  const auto usable = std::ranges::count(disk_problems, "");
  if (usable == 0 || usable == world.size()) return;
  if (!disk_problems[world.rank()].empty()) throw Failure("{}", disk_problems[world.rank()]);
  world.largest(0);  // where this rank waits to be ended
}

Survey::Survey(const World& world, const Config& config) {
  std::vector<RankHost> hosts = survey_hosts(world);
  disk_problems = add_disks(world, config, hosts);
  // If any rank was given a GPU, all must have one.
  std::array<double, 1> on_gpus{device_at_hand(config) == DeviceKind::cuda ? 1.0 : 0.0};
  world.sum(on_gpus);
  if (on_gpus[0] > 0) {
    own_gpu = add_gpus(world, config, hosts);
    free_at_start = hosts[world.rank()].gpu->free_bytes;
  }
  std::string calibration;
  world.on_first([&] { calibration = read_calibration(); });
  calibration = world.broadcast(calibration);
  world.agree([&] { hardware = hardware_at_hand(config, hosts); });
  if (on_gpus[0] > 0 && world.size() > 1) {
    links = GpuLinks(world, setup_of(world.rank(), config), may_shard_by_node(config, hardware));
    add_nccl(world, links, own_gpu, hosts);
    hardware = hardware_at_hand(config, hosts);
  }
  apply_calibration(calibration, hardware);
}

DeviceSetup Survey::setup_of(int rank, const Config& config) const {
  return {.kind = hardware.kind,
          .hardware = hardware.ranks[rank],
          .gpu = own_gpu,
          .tf32 = config.tf32.value_or(true),
          .deterministic = config.deterministic,
          .reference_fallback = config.reference_fallback,
          .free_at_start = free_at_start};
}

}  // namespace ballast
