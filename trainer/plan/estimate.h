#pragma once

#include "trainer/plan/model_flops.h"
#include "trainer/plan/plan.h"

namespace ballast {

// The bytes that one rank reads from its disk in a step, and writes to it.
struct DiskTraffic {
  double in_passes = 0;
  double in_update = 0;
  double written = 0;  // of both
};

// A rough model of a step's time with full rows, good enough to rank settings. docs/memory.md gives its terms.
class StepModel {
 public:
  explicit StepModel(const Job& job);

  double seconds(const Settings& settings, const Division& division) const;  // of the slowest rank
  DiskTraffic disk_traffic(const Settings& settings, const Division::Kind& kind, const Workload& workload) const;

 private:
  double rank_seconds(const Settings& settings, const Division::Kind& kind, const Workload& workload) const;
  double compute_seconds(const Settings& settings, const Division::Kind& kind, const Workload& workload) const;
  double sharing_seconds(const Settings& settings, const Division::Kind& kind, const Workload& workload) const;
  // The rank's own bytes of the weights of the last `units`, times how often a step gathers them.
  double gathered_bytes(const Settings& settings, const ShardGroups& groups, const Workload& workload,
                        int64_t units) const;
  double input_bytes(const Division::Kind& kind, const Workload& workload) const;  // of one block

  const Job& job_;
  ModelFlops flops_;
  bool updates_early_;
  // Entry n is the sum over the last n units.
  std::vector<double> frozen_bytes_{0};
  std::vector<double> trainable_elements_{0};
  double head_columns_ = 0;  // of the queries, keys, values and outputs of all the attentions
  std::vector<int> ranks_on_node_;
};

// Whether a unit may be updated as soon as its gradient is whole. Clipping and a loss scale need the whole model's
// gradient first, and Adafactor needs every rank's.
bool may_update_early(const Job& job);

}  // namespace ballast
