#include "launcher/submit/sizing.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>

#include "io/written_pages.h"
#include "trainer/model/sources.h"
#include "trainer/plan/calibration.h"
#include "trainer/plan/machine.h"
#include "trainer/plan/mirror.h"

namespace ballast {
namespace {

int64_t total(const Counts& counts) { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }

// The job on the first nodes of each group.
Job on_nodes(Job job, const std::vector<NodeGroup>& groups, const Counts& counts) {
  Hardware kept{job.hardware.kind};
  std::vector<size_t> ranks;
  size_t first_rank = 0;
  for (size_t group = 0; group < groups.size(); ++group) {
    const auto each = static_cast<size_t>(groups[group].gpus);
    for (size_t index = 0; index < each * static_cast<size_t>(counts[group]); ++index) {
      RankHardware rank = job.hardware.ranks[ranks.emplace_back(first_rank + index)];
      if (index % each == 0) kept.node_memory.push_back(job.hardware.node_memory[rank.node]);
      rank.node = static_cast<int>(kept.node_memory.size()) - 1;
      kept.ranks.push_back(rank);
    }
    first_rank += each * static_cast<size_t>(groups[group].count);
  }
  for (std::vector<double>* shares : {&job.config.tuning.batch_shares, &job.config.tuning.state_shares}) {
    std::vector<double> selected;
    for (size_t index = 0; !shares->empty() && index < ranks.size(); ++index)
      selected.push_back((*shares)[ranks[index]]);
    *shares = std::ranges::any_of(selected, [](double share) { return share > 0; }) ? selected : std::vector<double>();
  }
  return {job.config, job.model, kept};
}

// Every count of a small group, and of a large one those that halve.
std::set<int64_t> counts_to_try(int64_t most, int64_t fewest) {
  std::set<int64_t> counts{fewest};
  for (int64_t count = most; count > fewest; count = most <= 8 ? count - 1 : count / 2) counts.insert(count);
  return counts;
}

// A few of the ways to be left with fewer nodes: one group shrinks, beside all the others or alone.
std::set<Counts> remnants(const Counts& all, int64_t min_nodes) {
  std::set<Counts> found;
  for (size_t group = 0; group < all.size(); ++group) {
    for (Counts counts : {all, Counts(all.size())}) {
      counts[group] = 0;
      const int64_t fewest = std::max<int64_t>(0, min_nodes - total(counts));
      if (fewest > all[group]) continue;
      for (const int64_t count : counts_to_try(all[group], fewest)) {
        counts[group] = count;
        found.insert(counts);
      }
    }
  }
  return found;
}

// Takes nodes from one group for as long as the job fits, which it does on `counts`.
Counts with_fewest(const Job& job, const std::vector<NodeGroup>& groups, Counts counts, size_t group) {
  int64_t fewest = std::max<int64_t>(0, job.config.launch.min_nodes - (total(counts) - counts[group]));
  while (fewest < counts[group]) {
    Counts fewer = counts;
    fewer[group] = (fewest + counts[group]) / 2;
    if (can_fit(on_nodes(job, groups, fewer))) {
      counts = fewer;
    } else {
      fewest = fewer[group] + 1;
    }
  }
  return counts;
}

// A heterogeneous job waits longer, and fails badly when it loses a node, so any single group is preferred.
Counts smallest_that_fits(const Job& job, const std::vector<NodeGroup>& groups, Counts all) {
  std::optional<Counts> best;
  for (size_t group = 0; group < all.size(); ++group) {
    Counts alone(all.size());
    alone[group] = all[group];
    if (alone != all && (total(alone) < job.config.launch.min_nodes || !can_fit(on_nodes(job, groups, alone))))
      continue;
    alone = with_fewest(job, groups, alone, group);
    if (!best || total(alone) < total(*best)) best = alone;
  }
  for (size_t group = all.size(); !best && group > 0; --group) all = with_fewest(job, groups, all, group - 1);
  return best.value_or(all);
}

// The plan for GPUs that have a tenth less free than they should, or for a smaller loss if it can't bear that.
std::optional<Plan> plan_for_fuller_gpus(const Job& job) {
  if (job.hardware.kind == DeviceKind::cpu) return {};
  for (const int part : {10, 20, 50}) {
    Job fuller = job;
    fuller.config.tuning.snapshot_to_host = job.config.tuning.snapshot_to_host.value_or(false);
    for (RankHardware& rank : fuller.hardware.ranks) rank.device_capacity -= rank.device_capacity / part;
    if (can_fit(fuller)) return make_plan(fuller);
  }
  return {};
}

// What each node must have for the job to choose `plan` again, and to go on if its GPUs are fuller.
std::vector<int64_t> node_needs(const Job& job, const Plan& plan) {
  Settings settings = plan.settings;
  settings.snapshot_to_host = job.config.tuning.snapshot_to_host.value_or(false);
  const Plan bare(job, settings, plan.division);
  const Plan fuller = plan_for_fuller_gpus(job).value_or(bare);
  std::vector<int64_t> mirror = mirror_bytes(job, plan);
  // A full fine-tune's mirror can double the job's memory, and so its wait in the queue. That is the user's choice.
  constexpr int64_t most_for_auto = int64_t{8} << 30;
  if (!job.config.launch.mirror_steps && !mirror.empty() && std::ranges::max(mirror) > most_for_auto) mirror.clear();
  std::vector<int64_t> needs;
  for (int node = 0; node < std::ssize(job.hardware.node_memory); ++node) {
    // A snapshot that is left at auto is kept only where as much again stays free.
    const int64_t snapshot = plan.node_bytes(node) - bare.node_bytes(node);
    const int64_t optional = std::max(snapshot, mirror.empty() ? 0 : mirror[node]);
    needs.push_back(std::max(plan.node_bytes(node) + optional, fuller.node_bytes(node)));
  }
  return needs;
}

}  // namespace

Hardware settle_hardware(Config& config, const std::vector<NodeGroup>& groups) {
  HardwareConfig& hardware = config.hardware;
  if (!hardware.device) hardware.device = groups.front().gpu.empty() ? DeviceKind::cpu : DeviceKind::cuda;
  if (hardware.device != DeviceKind::simulated) {
    Config described = config;
    described.hardware.nodes = groups;
    return cluster_hardware(described);
  }
  const bool names_gpus = !hardware.nodes.empty() && hardware.simulated_gpu == HardwareConfig().simulated_gpu;
  if (names_gpus) hardware.simulated_gpu.clear();
  std::vector<RankHost> hosts;
  int node = 0;
  for (const NodeGroup& group : groups) {
    for (int64_t index = 0; index < group.count; ++index)
      hosts.insert(hosts.end(), static_cast<size_t>(group.gpus),
                   {.node = node++, .node_memory = group.host_memory, .node_disk = disk_capacity(config, group)});
    if (names_gpus)
      hardware.simulated_gpu.insert(hardware.simulated_gpu.end(), static_cast<size_t>(group.count * group.gpus),
                                    group.gpu);
  }
  Hardware simulated = hardware_at_hand(config, hosts);
  if (!hardware.device_memory.empty() || std::ranges::none_of(groups, [](auto& it) { return !!it.device_memory; }))
    return simulated;
  for (const NodeGroup& group : groups)
    for (int64_t rank = 0; rank < group.count * group.gpus; ++rank)
      hardware.device_memory.push_back(
          group.device_memory.value_or(simulated.ranks[hardware.device_memory.size()].device_capacity));
  return hardware_at_hand(config, hosts);
}

Sizing size_job(const Job& job, const Plan& plan, const std::vector<NodeGroup>& groups) {
  Counts all;
  for (const NodeGroup& group : groups) all.push_back(group.count);
  Sizing sizing{total(all), std::vector<int64_t>(groups.size()), smallest_that_fits(job, groups, all)};
  std::set<Counts> tried = remnants(all, groups.size() == 1 ? sizing.smallest.front() : job.config.launch.min_nodes);
  tried.insert(sizing.smallest);
  for (const Counts& counts : tried) {
    const Job remnant = on_nodes(job, groups, counts);
    const Plan smaller = counts == all ? plan : make_plan(remnant);
    if (!smaller.fits()) continue;
    sizing.fewest_nodes = std::min(sizing.fewest_nodes, total(counts));
    const std::vector<int64_t> needs = node_needs(remnant, smaller);
    size_t node = 0;
    for (size_t group = 0; group < groups.size(); ++group)
      for (int64_t index = 0; index < counts[group]; ++index)
        sizing.host_memory[group] = std::max(sizing.host_memory[group], needs[node++]);
  }
  // For the supervisor, the helpers and the files that are being read.
  constexpr int64_t margin = int64_t{512} << 20;
  for (size_t group = 0; group < groups.size(); ++group) {
    int64_t& memory = sizing.host_memory[group];
    const int64_t spare = memory / 16 + margin + groups[group].gpus * written_pages_bytes;
    memory = std::min(groups[group].host_memory, memory + spare);
  }
  return sizing;
}

bool has_no_work_for(Config config, const Counts& nodes, const Counts& some) {
  const std::vector<NodeGroup> groups = config.hardware.nodes;
  Counts others(nodes.size());
  std::ranges::transform(nodes, some, others.begin(), std::minus());
  // A share that the user has given a rank is work too.
  if (total(others) < config.launch.min_nodes || !config.tuning.state_shares.empty() ||
      !std::ranges::equal(nodes, groups, std::less_equal(), {}, &NodeGroup::count))
    return false;
  Hardware hardware = settle_hardware(config, groups);
  apply_calibration(read_calibration(), hardware);
  const Architecture model = describe_model(config, fetch_model(config, hub::Parts::config));
  const Job whole(config, model, hardware);
  const Plan plan = make_plan(on_nodes(whole, groups, nodes));
  auto rows = plan.division->rows.begin();
  for (size_t group = 0; group < groups.size(); ++group) {
    int64_t idle = 0;
    for (int64_t node = 0; node < nodes[group]; ++node, rows += groups[group].gpus)
      idle += std::accumulate(rows, rows + groups[group].gpus, int64_t{0}) == 0 ? 1 : 0;
    if (idle < some[group]) return false;
  }
  const Plan without = make_plan(on_nodes(whole, groups, others));
  // A rank with no rows still holds and updates state. That must be worth half of what a share of the rows would be.
  const double share =
      1 - static_cast<double>(without.division->rows.size()) / static_cast<double>(plan.division->rows.size());
  return plan.fits() && without.fits() && plan.step_seconds >= without.step_seconds * (1 - share / 2);
}

}  // namespace ballast
