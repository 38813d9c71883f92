#pragma once

#include "trainer/shard/rank_state.h"
#include "trainer/step/micro_batch.h"

namespace ballast {

// What a step's metrics report about the routers of a mixture of experts.
struct RoutingMetrics {
  std::optional<double> router_loss;           // the auxiliary loss before weighting; empty if its weight is 0
  std::optional<double> busiest_expert_share;  // of its block's choices; empty if the model has no experts
};

// Counts which experts a step's tokens go to, for the routers' auxiliary loss and for the metrics. docs/experts.md
// defines both.
class RoutingCounts {
 public:
  explicit RoutingCounts(RankState& rank) : rank_(rank) {}

  // Clears the counts, before a step's forward passes. The auxiliary loss's gradients will be multiplied by
  // `loss_scale`.
  void start(const std::vector<Row>& rows, double loss_scale);
  // What a block's router is told for its first forward pass in the step (not a recomputation), and for its backward
  // pass.
  MixtureTurn forward_turn(int64_t block) const;
  MixtureTurn backward_turn() const { return {.balance = balance_}; }

  // Returns this rank's counts for the step, in a list that has the same length on every rank.
  std::vector<double> take(const std::vector<Row>& rows) const;
  // `sums` are the lists from `take`, added up over all the ranks.
  RoutingMetrics metrics_of(std::span<const double> sums) const;

 private:
  std::vector<float> read(const Buffer& buffer) const;

  RankState& rank_;
  const Architecture& model_ = rank_.job.model;
  const ActivationBuffers& buffers_ = rank_.buffers.activations;
  double per_token_ = 0;  // 1 / (the step's tokens * the square of the number of blocks with experts)
  float balance_ = 0;
};

}  // namespace ballast
