#include "trainer/plan/plan.h"

#include <algorithm>

#include "trainer/plan/placement.h"

namespace ballast {

Plan::Plan(const Job& job, const Settings& chosen, std::shared_ptr<const Division> divided)
    : settings(chosen), division(std::move(divided)) {
  for (const Division::Kind& kind : division->kinds) {
    const int rank = kind.first_rank;
    buffers.emplace_back(job, settings, rank, kind.groups, kind.row_share, division->workload(settings, rank));
    const int64_t excess = buffers.back().device_bytes() - job.hardware.ranks[rank].device_capacity;
    device_shortfall = std::max(device_shortfall, excess);
    margin_shortfall = std::max(margin_shortfall, excess + job.hardware.margin_bytes(rank));
  }
  for (const Division::NodeKind& kind : division->node_kinds) {
    const int64_t memory = job.hardware.node_memory[kind.first_node];
    host_shortfall = std::max(host_shortfall, node_bytes(kind.first_node) - memory);
    crowds_host = crowds_host || node_bytes(kind.first_node) > memory - memory / 16;
    disk_shortfall =
        std::max(disk_shortfall, disk_bytes(kind.first_node) - job.hardware.ranks[kind.first_rank].disk_capacity);
  }
}

int64_t Plan::node_bytes(int node) const {
  int64_t bytes = 0;
  for (const int kind : division->node_kinds[division->kind_of_node[node]].rank_kinds)
    bytes += buffers[kind].host_bytes();
  return bytes;
}

int64_t Plan::disk_bytes(int node) const {
  int64_t bytes = 0;
  for (const int kind : division->node_kinds[division->kind_of_node[node]].rank_kinds)
    bytes += buffers[kind].list.total_bytes(Place::disk);
  return bytes;
}

Config resolved_config(const Job& job, const Plan& plan) {
  const Settings& settings = plan.settings;
  Config config = job.config;
  config.hardware.device = job.hardware.kind;
  config.hardware.device_memory.clear();
  for (const RankHardware& rank : job.hardware.ranks) config.hardware.device_memory.push_back(rank.device_capacity);
  const Precision half = job.storage_type == NumberType::bf16 ? Precision::bf16 : Precision::fp16;
  config.precision = job.storage_type == NumberType::fp32 ? Precision::fp32 : half;
  config.tuning = {.micro_batch_size = settings.micro_batch_size,
                   .wave_size = settings.wave_size,
                   .sharding = settings.sharding,
                   .gradient_checkpointing = settings.recomputed_blocks > 0,
                   .keep_gathered = settings.keep_gathered,
                   .context_parallel_size = settings.row_ranks,
                   .snapshot_to_host = settings.snapshot_to_host,
                   .mlp_tile_tokens = settings.mlp_tile_tokens,
                   .batch_shares = plan.division->batch_shares,
                   .state_shares = plan.division->state_shares};
  for (const StateKind& kind : state_kinds) config.tuning.*kind.asked = kind.spelt(job, settings.*kind.chosen);
  config.loop.tensor_parallel_size
      .reset();  // the global batch is fixed by now, and this would multiply the group again
  return config;
}

}  // namespace ballast
