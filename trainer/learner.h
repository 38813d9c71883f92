#pragma once

#include "io/data/prepared.h"
#include "trainer/optim/loss_scale.h"
#include "trainer/optim/optimizer.h"
#include "trainer/plan/model_flops.h"
#include "trainer/preference/preferences.h"

namespace ballast {

struct StepResult {
  double loss;
  double token_accuracy;
  double gradient_norm;  // before clipping
  int64_t tokens;
  double model_flops;
  RoutingMetrics routing;
  RewardMetrics rewards;
};

struct Evaluation {
  double loss;
  RewardMetrics rewards;
  NamedLosses set_losses;
};

// A split's rows in order, as many at a time as a step has.
std::vector<int64_t> rows_of_batch(const Split& data, int64_t batch_size, int64_t batch);

// A model being trained. Its calls are collective, and give the same result on every rank.
class Learner {
 public:
  explicit Learner(RankState& rank);

  // Repeats a batch that overflows fp16 at a lower loss scale. Throws, with no weight changed, if nothing helps.
  // No weight or optimizer state changes before `before_update` returns. Only where the host updates units during the
  // backward pass may some have changed when a gradient proves not to be finite.
  StepResult step(int64_t step, const Split& data, const std::vector<int64_t>& row_numbers, double learning_rate,
                  const std::function<void()>& before_update);

  // The mean loss of each evaluation set, and of all together: over the labelled tokens, or over the pairs or KTO's
  // answers. Empty if `must_stop`, which is asked between batches, has said so.
  std::optional<Evaluation> evaluate(const PreparedData& data, const std::function<bool()>& must_stop);

  // Before the first step of a run that needs a reference. Throws if a score isn't finite.
  std::vector<std::pair<int64_t, double>> score_for_reference(const Split& data,
                                                              const std::vector<int64_t>& row_numbers);
  void use(const ReferenceScores& reference) { preferences_.use(reference); }

  Optimizer& optimizer() { return optimizer_; }
  LossScale& loss_scale() { return loss_scale_; }

 private:
  void rebalance(std::span<const double> speeds);
  std::string explain_loss(const Split& data, const std::vector<int64_t>& row_numbers, uint64_t dropout_seed);

  RankState& rank_;
  ModelFlops flops_;
  Balancer balancer_;
  Passes passes_;
  Preferences preferences_;
  Optimizer optimizer_;
  LossScale loss_scale_;
  bool updates_early_;
};

}  // namespace ballast
