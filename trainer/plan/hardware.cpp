#include "trainer/plan/hardware.h"

#include <algorithm>

#include "io/error.h"
#include "trainer/plan/limits.h"
#include "trainer/plan/machine.h"

namespace ballast {
namespace {

const Processor* cpu_core() { return interned({"cpu", 0, 0, 100e9, 100e9, 10e9, 10e9, 5e9}); }

const Processor* find_gpu(const Config& config, std::string_view key, std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (name == "h100") name = "h100-80gb";
  const std::vector<Processor>& gpus = known_gpus();
  if (const auto found = std::ranges::find(gpus, name, &Processor::name); found != gpus.end()) return interned(*found);
  std::string known;
  for (const Processor& gpu : gpus) known += fmt::format("{}{}", known.empty() ? "" : ", ", gpu.name);
  throw InputError("{}: {}: \"{}\" isn't a known GPU. Choose the nearest of {}, and give its size in device_memory.",
                   text_of(config.file), key, name, known);
}

// A real GPU has no more than is free. One that is described or simulated is as large as the user says.
void apply_memory_caps(const Config& config, Hardware& hardware, bool real_gpus) {
  const std::vector<int64_t>& caps = config.hardware.device_memory;
  check_list_length(config, "device_memory", caps.size(), hardware.rank_count(), true);
  if (caps.empty()) return;
  for (size_t rank = 0; rank < hardware.ranks.size(); ++rank) {
    int64_t& capacity = hardware.ranks[rank].device_capacity;
    capacity = real_gpus ? std::min(capacity, caps[rank % caps.size()]) : caps[rank % caps.size()];
  }
}

RankHardware real_gpu(const Config& config, const RankHost& host, const std::vector<RankHost>& hosts) {
  const Gpu& gpu = *host.gpu;
  if (gpu.capability < 70) refuse_gpus(config, gpu.name + " is older than the V100, the oldest that Ballast serves");
  const auto users = std::ranges::count_if(hosts, [&](const RankHost& other) { return other.gpu->id == gpu.id; });
  // Rounded, so that like GPUs get like plans.
  constexpr int64_t step = int64_t{64} << 20;
  return {processor_of(gpu),
          std::max(step, std::min(gpu.free_bytes, gpu.total_bytes) / users / step * step),
          host.node,
          host.threads,
          {round_up(host.nccl.all, step), round_up(host.nccl.node, step)}};
}

}  // namespace

int64_t Hardware::margin_bytes(int rank) const {
  return kind == DeviceKind::cuda ? std::max(int64_t{768} << 20, ranks[rank].device_capacity / 50) : 0;
}

DeviceKind device_at_hand(const Config& config) {
  return config.hardware.device.value_or(was_given_gpus() ? DeviceKind::cuda : DeviceKind::cpu);
}

void refuse_gpus(const Config& config, std::string_view reason) {
  throw InputError("{}: {}, but {}. Or set `device: cpu` to train on the CPU, or `device: simulated` to rehearse.",
                   text_of(config.file), config.hardware.device ? "`device` is cuda" : "the job was given GPUs",
                   reason);
}

std::string_view name_of(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return "cpu";
  return kind == DeviceKind::cuda ? "cuda" : "simulated";
}

void check_list_length(const Config& config, std::string_view key, size_t length, int ranks, bool one_for_all) {
  if (length == 0 || length == static_cast<size_t>(ranks) || (one_for_all && length == 1)) return;
  throw InputError("{}: {} has {} entries, and the job has {} ranks. Give one for each rank{}.", text_of(config.file),
                   key, length, ranks, one_for_all ? ", or one for all" : "");
}

int ranks_named_by(const Config& config) {
  return static_cast<int>(
      std::max({size_t{1}, config.hardware.device_memory.size(), config.hardware.simulated_gpu.size(),
                config.tuning.batch_shares.size(), config.tuning.state_shares.size()}));
}

int64_t disk_capacity(const Config& config, const NodeGroup& group) {
  return config.hardware.offload_folder.empty() ? 0 : group.local_disk.value_or(0);
}

Hardware cluster_hardware(const Config& config) {
  Hardware hardware{.kind = config.hardware.device.value_or(DeviceKind::cuda)};
  for (const NodeGroup& group : config.hardware.nodes) {
    if (group.count > max_ranks || group.gpus > max_ranks ||
        hardware.rank_count() + group.count * group.gpus > max_ranks)
      throw InputError("{}: cluster.nodes is past the limit of {} ranks. Check count and gpus.", text_of(config.file),
                       max_ranks);
    const bool on_cpu = hardware.kind == DeviceKind::cpu;
    const Processor* processor = on_cpu ? cpu_core() : find_gpu(config, "cluster.nodes.gpu", group.gpu);
    if (hardware.kind == DeviceKind::cuda && !runs_on(BALLAST_GPU_ARCHITECTURES, processor->capability))
      throw InputError(
          "{}: cluster.nodes.gpu: the {} is sm_{}, and this Ballast is compiled for {}. Choose another GPU, or add its "
          "architecture to TORCH_CUDA_ARCH_LIST and build again.",
          text_of(config.file), processor->name, processor->capability, BALLAST_GPU_ARCHITECTURES);
    const int64_t capacity = group.device_memory.value_or(on_cpu ? group.host_memory : processor->usable_bytes);
    for (int64_t node = 0; node < group.count; ++node) {
      const RankHardware rank{.processor = processor,
                              .device_capacity = capacity,
                              .node = static_cast<int>(hardware.node_memory.size()),
                              .disk_capacity = disk_capacity(config, group)};
      hardware.ranks.insert(hardware.ranks.end(), static_cast<size_t>(group.gpus), rank);
      hardware.node_memory.push_back(group.host_memory);
    }
  }
  apply_memory_caps(config, hardware, false);
  return hardware;
}

Hardware hardware_at_hand(const Config& config, const std::vector<RankHost>& hosts) {
  Hardware hardware{.kind = hosts.front().gpu ? DeviceKind::cuda : device_at_hand(config)};
  const std::vector<std::string>& names = config.hardware.simulated_gpu;
  const bool simulated = hardware.kind == DeviceKind::simulated;
  if (simulated) check_list_length(config, "simulated_gpu", names.size(), static_cast<int>(hosts.size()), true);
  std::vector<int64_t> node_disks;
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    const RankHost& host = hosts[rank];
    if (host.node == std::ssize(hardware.node_memory)) {
      hardware.node_memory.push_back(host.node_memory);
      node_disks.push_back(host.node_disk);
    }
    if (host.gpu) {
      hardware.ranks.push_back(real_gpu(config, host, hosts));
      continue;
    }
    const Processor* processor = simulated ? find_gpu(config, "simulated_gpu", names[rank % names.size()]) : cpu_core();
    const int64_t capacity = simulated ? processor->usable_bytes : hardware.node_memory[host.node];
    hardware.ranks.push_back({processor, capacity, host.node, host.threads});
  }
  for (RankHardware& rank : hardware.ranks) rank.disk_capacity = node_disks[rank.node];
  apply_memory_caps(config, hardware, hardware.kind == DeviceKind::cuda);
  return hardware;
}

}  // namespace ballast
