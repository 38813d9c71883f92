#pragma once

#include "io/data/prepared.h"
#include "trainer/optim/loss_scale.h"
#include "trainer/optim/optimizer.h"
#include "trainer/plan/model_flops.h"
#include "trainer/step/passes.h"

namespace ballast {

struct StepResult {
  double loss;
  double token_accuracy;
  double gradient_norm;  // before clipping
  int64_t tokens;
  double model_flops;
  RoutingMetrics routing;
};

// A model being trained. Its calls are collective, and give the same result on every rank.
class Learner {
 public:
  explicit Learner(RankState& rank);

  // Repeats a batch that overflows fp16 at a lower loss scale. Throws, with no weight changed, if nothing helps.
  // No weight or optimizer state changes before `before_update` returns. Only where the host updates units during the
  // backward pass may some have changed when a gradient proves not to be finite.
  StepResult step(int64_t step, const Split& data, const std::vector<int64_t>& row_numbers, double learning_rate,
                  const std::function<void()>& before_update);

  // The mean loss over all the labelled tokens. Empty if `must_stop`, which is asked between batches, has said so.
  std::optional<double> evaluate(const Split& data, const std::function<bool()>& must_stop);

  Optimizer& optimizer() { return optimizer_; }
  LossScale& loss_scale() { return loss_scale_; }

 private:
  void rebalance(std::span<const double> speeds);
  std::string explain_loss(const Split& data, const std::vector<int64_t>& row_numbers, uint64_t dropout_seed);

  RankState& rank_;
  ModelFlops flops_;
  Balancer balancer_;
  Passes passes_;
  Optimizer optimizer_;
  LossScale loss_scale_;
  bool updates_early_;
};

}  // namespace ballast
