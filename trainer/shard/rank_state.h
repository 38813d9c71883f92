#pragma once

#include <memory>
#include <vector>

#include "trainer/comm/gpu_links.h"
#include "trainer/device/memory.h"
#include "trainer/plan/plan.h"
#include "trainer/shard/disk_store.h"

namespace ballast {

namespace profile {
class RecordedDevice;
}

// A rank's own range of a segment.
struct Shard {
  Stream optimizer_stream() const { return buffers.updates_on_host() ? Stream::host : Stream::compute; }

  const Segment& segment;
  const SegmentBuffers& buffers;
  Range range;
  std::vector<int64_t> edges;  // of all the ranges in its group, in elements
  Passage& weights_passage;

  Event updated;        // the weights are those of the latest step
  Event reduced;        // the gradient holds all waves so far
  int64_t version = 0;  // counts the updates
};

// What the parts of the trainer share on one rank: its plan, device, memory, communicators and shards.
struct RankState {
  // All work goes through `recorded`, if there is one. The caller keeps no copy of `links`, so that one which the plan
  // doesn't use gives its memory back.
  RankState(const World& ranks, const Job& planned_job, const Plan& job_plan, Device& own_device, GpuLinks links,
            profile::RecordedDevice* recorded = nullptr);

  // Whether this rank is in the first of the shard groups that replicate the trained state. Only that group's gradients
  // count towards the norm, and only its state is saved.
  bool is_primary() const { return groups.trainable.leader() == 0; }
  // The optimizer's buffers for one stream, which is `compute` or `host`.
  const OptimizerSide& optimizer_side(Stream stream) const {
    return stream == Stream::host ? buffers.state.on_host : buffers.state.on_device;
  }
  // Waits for all work, and has the weights gathered anew, so that the host may replace them between two passes.
  void let_go_of_weights();
  Passage passage_through(const Buffer& windows) { return {device, memory, disk, windows}; }
  // Waits for the compute stream or the host's, and copies out a buffer that it has written.
  void read_result(Stream stream, const Buffer& buffer, Bytes into);
  Communicator& communicator_of(const Segment& segment) const {
    return segment.trainable ? *trainable_ranks : *frozen_ranks;
  }

  template <typename T>
  std::span<T> span_of(const Buffer& buffer) const {
    return as_span<T>(memory[buffer]);
  }

  // The first rows of one of a buffer's matrices, in the type that the rank computes in.
  Matrix matrix(const Buffer& buffer, int64_t rows, int64_t columns, int64_t index = 0) const {
    return {memory.at(buffer, index), compute_type, rows, columns};
  }

  const World& world;
  const Job& job;
  const Plan& plan;
  const Settings& settings;
  const RankBuffers& buffers;
  ShardGroups groups;
  RowGroup row_group;
  NumberType compute_type;
  Device& device;
  Memory memory;
  DiskQueue disk{device, memory};
  std::vector<Passage> weight_passages;  // for each place in a unit's list of segments
  std::vector<Shard> shards;             // one for each segment
  std::shared_ptr<Communicator> all_ranks, trainable_ranks, frozen_ranks;
};

}  // namespace ballast
