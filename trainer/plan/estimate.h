#pragma once

#include "trainer/plan/model_flops.h"
#include "trainer/plan/plan.h"

namespace ballast {

// The bytes that one rank moves to and from its offload disk in a step.
struct DiskTraffic {
  double in_passes = 0;  // read or written during the forward and backward passes
  double in_update = 0;  // read or written during the optimizer's update
  double written = 0;    // how many of all those bytes are writes
};

// Estimates how long a training step takes if every row is full. The estimate is rough, but good enough to rank
// settings. docs/memory.md gives its terms. A unit, below, is the weights that are gathered from the ranks at once,
// such as one block's.
class StepModel {
 public:
  explicit StepModel(const Job& job);

  double seconds(const Settings& settings, const Division& division) const;  // of the slowest rank
  DiskTraffic disk_traffic(const Settings& settings, const Division::Kind& kind, const Workload& workload) const;

 private:
  double rank_seconds(const Settings& settings, const Division::Kind& kind, const Workload& workload) const;
  double compute_seconds(const Settings& settings, const Division::Kind& kind, const Workload& workload) const;
  double sharing_seconds(const Settings& settings, const Division::Kind& kind, const Workload& workload) const;
  // The bytes that the rank owns of the weights of the model's last `units` units, times how often a step gathers them.
  double gathered_bytes(const Settings& settings, const ShardGroups& groups, const Workload& workload,
                        int64_t units) const;
  double input_bytes(const Division::Kind& kind, const Workload& workload) const;  // of one block, in a step

  const Job& job_;
  ModelFlops flops_;
  bool updates_early_;
  // In both vectors, entry n is the sum over the model's last n units.
  std::vector<double> frozen_bytes_{0};
  std::vector<double> trainable_elements_{0};
  double head_columns_ = 0;  // the total width of the queries, keys, values and outputs of all the attentions
  std::vector<int> ranks_on_node_;
};

// Whether a unit may be updated as soon as its gradient is whole. Clipping and a loss scale need the whole model's
// gradient first, and Adafactor needs every rank's.
bool may_update_early(const Job& job);

}  // namespace ballast
