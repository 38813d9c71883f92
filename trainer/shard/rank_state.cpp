#include "trainer/shard/rank_state.h"

#include "trainer/plan/offload_folder.h"
#include "trainer/profile/recorded_device.h"

namespace ballast {
namespace {

Memory allocate_together(const World& world, Device& device, const Job& job, const Plan& plan, GpuLinks& links) {
  // A rank's NCCL buffers are free only once its peers have closed the link too.
  if (plan.settings.sharding != Sharding::node) world.agree([&] { links.node.reset(); });
  const RankBuffers& buffers = plan.buffers_of(world.rank());
  std::optional<Memory> memory;
  world.agree([&] {
    const bool uses_disk = buffers.list.arena_bytes(Place::disk) > 0;
    memory.emplace(device, buffers.list, buffers.staging, uses_disk ? offload_folder(job.config) : fs::path());
  });
  return *memory;
}

}  // namespace

RankState::RankState(const World& ranks, const Job& planned_job, const Plan& job_plan, Device& own_device,
                     GpuLinks links, profile::RecordedDevice* recorded)
    : world(ranks),
      job(planned_job),
      plan(job_plan),
      settings(plan.settings),
      buffers(plan.buffers_of(world.rank())),
      groups(job, settings.sharding, plan.division->state_shares, world.rank()),
      row_group(job, plan.division->batch_shares, settings.row_ranks, world.rank()),
      compute_type(job.compute_type(world.rank())),
      device(recorded != nullptr ? *recorded : own_device),
      memory(allocate_together(world, device, job, plan, links)) {
  const auto connect = [&](int first_rank, const std::shared_ptr<GpuLink>& link) -> std::shared_ptr<Communicator> {
    auto communicator = make_communicator(world.group(first_rank), own_device, memory[buffers.network_staging], link);
    return recorded != nullptr ? recorded->recorded(std::move(communicator)) : std::move(communicator);
  };
  all_ranks = connect(0, links.all);
  // Each communicator takes memory on a GPU, so groups that are the same share one.
  trainable_ranks =
      groups.trainable.size() == world.size() ? all_ranks : connect(groups.trainable.leader(), links.node);
  frozen_ranks =
      settings.sharding == Sharding::replicate_frozen ? connect(groups.frozen.leader(), nullptr) : trainable_ranks;
  for (const Buffer& windows : buffers.state.weight_windows) weight_passages.push_back(passage_through(windows));
  for (int index = 0; index < job.parameters.segment_count(); ++index) {
    const Segment& segment = job.parameters.segments[index];
    const ShardGroup& group = groups.of(segment);
    const std::vector<int>& of_unit = job.parameters.units[segment.unit].segments;
    shards.push_back({segment, buffers.state.segments[index], group.own_range(segment), group.edges(segment),
                      weight_passages[std::ranges::find(of_unit, index) - of_unit.begin()]});
  }
}

void RankState::let_go_of_weights() {
  disk.finish_all();
  for (size_t stream = 0; stream < stream_count; ++stream) device.drain(static_cast<Stream>(stream));
  for (Passage& passage : weight_passages) passage.forget();
  for (Shard& shard : shards) ++shard.version;
}

void RankState::read_result(Stream stream, const Buffer& buffer, Bytes into) {
  device.synchronize(device.record(stream));
  memory.read(memory[buffer], into);
}

}  // namespace ballast
