#include "trainer/shard/rank_state.h"

namespace ballast {
namespace {

Memory allocate_together(const World& world, Device& device, const RankBuffers& buffers) {
  std::optional<Memory> memory;
  world.agree([&] { memory.emplace(device, buffers.list, buffers.staging); });
  return *memory;
}

}  // namespace

RankState::RankState(const World& ranks, const Job& planned_job, const Plan& job_plan, Device& own_device)
    : world(ranks),
      job(planned_job),
      plan(job_plan),
      settings(plan.settings),
      buffers(plan.buffers_of(world.rank())),
      groups(job, settings.sharding, plan.division->state_shares, world.rank()),
      compute_type(job.compute_type(world.rank())),
      device(own_device),
      memory(allocate_together(world, device, buffers)),
      all_ranks(world.communicator(0, device, memory[buffers.network_staging])),
      // Each communicator takes memory on a GPU, so groups that are the same share one.
      trainable_ranks(groups.trainable.size() == world.size()
                          ? all_ranks
                          : world.communicator(groups.trainable.leader(), device, memory[buffers.network_staging])),
      frozen_ranks(settings.sharding == Sharding::replicate_frozen
                       ? world.communicator(groups.frozen.leader(), device, memory[buffers.network_staging])
                       : trainable_ranks) {
  for (int index = 0; index < job.parameters.segment_count(); ++index) {
    const Segment& segment = job.parameters.segments[index];
    const ShardGroup& group = groups.of(segment);
    shards.push_back({segment, buffers.state.segments[index], group.own_range(segment), group.edges(segment)});
  }
}

}  // namespace ballast
