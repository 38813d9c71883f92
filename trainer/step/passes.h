#pragma once

#include <functional>

#include "trainer/plan/balancer.h"
#include "trainer/step/bindings.h"
#include "trainer/step/block_inputs.h"
#include "trainer/step/objective.h"
#include "trainer/step/routing.h"
#include "trainer/step/shared_rows.h"

namespace ballast {

// One rank's sums over labelled tokens.
struct LossTotals {
  double loss = 0;
  double correct = 0;
  double speed = 0;           // its rows' tokens for each second that it computed; 0 if that was too short to tell
  std::vector<Score> scores;  // of all the batch's samples, and the same on all ranks; only with an objective
};

// Lets the optimizer start before the backward pass has ended.
struct EarlyUpdates {
  // A collective call, which gets the rank's own sum of the step's loss. It returns whether any unit may be updated.
  std::function<bool(double loss)> begin;
  std::function<void(int unit)> update;  // is called once the unit's whole gradient is on its way to its owner
};

// Runs the model forward and backward: it gathers the weights of one unit (such as a block) after another, runs that
// unit's layers, and reduces its gradients. All ranks call it with the same rows, each computes its own share of them,
// and all make the same collective calls, whatever their shares.
class Passes {
 public:
  // `split` may change between calls.
  Passes(RankState& rank, const RowSplit& split);

  // Leaves the gradient of the mean loss over the batch's `labels`, times `loss_scale`, with the ranks that own it.
  // With an `objective`, it is the gradient of that in place of the mean.
  LossTotals forward_and_backward(const std::vector<Row>& rows, uint64_t dropout_seed, double loss_scale, double labels,
                                  const EarlyUpdates* early_updates, const Objective* objective);
  std::vector<double> gradient_squares() { return gradients_.squares(); }
  const RoutingCounts& routing() const { return routing_; }  // of the last forward_and_backward

  LossTotals evaluate(const std::vector<Row>& rows);
  std::vector<Score> score(const std::vector<Row>& rows);  // of each sample, on all ranks

  // For generation, where each rank has samples of its own, or none. It calls `take` with each sample's index and the
  // logits of its next token, before any cap. `only_last` is as for TokenFeed::send.
  void predict(std::span<const Unfinished> samples, bool only_last,
               const std::function<void(int64_t, std::span<float>)>& take);

  // Goes forward slowly, to find the first unit whose output isn't finite in each of this rank's rows.
  struct Fault {
    int64_t place;  // of the row in the batch
    int unit;
  };
  std::vector<Fault> find_faults(const std::vector<Row>& rows, uint64_t dropout_seed);

 private:
  using Wave = std::vector<MicroBatch>;
  using AfterUnit = std::function<void(int unit)>;

  std::vector<PlacedRow> own_rows(const std::vector<Row>& rows) const;
  void for_waves(const std::vector<Row>& rows, std::optional<uint64_t> dropout_seed,
                 const std::function<void(const Wave&, WavePosition)>& work);
  // Runs one of the model's parts on each micro-batch. Times the work, which waits for no other rank.
  void compute(size_t part, const Wave& wave, bool trains,
               const std::function<void(const Pass&, const MicroBatch&)>& work);
  // Calls work(a group's number) for each group of a block's experts, while that is gathered; or once, if it has none.
  void for_groups(size_t part, bool backward, const std::function<void(int group)>& work);
  void reduce(int unit, WavePosition position);
  void backward_block(size_t part, const Wave& wave, WavePosition position);
  void forward(const Wave& wave, bool trains, const AfterUnit& after_unit = {});
  void head(const Wave& wave, std::optional<float> gradient_scale, int64_t first_total = 0);
  void add_scores(const Wave& wave, std::span<Score> scores);
  void weigh_labels(const Wave& wave, std::span<const Score> slopes);
  void backward(const Wave& wave, WavePosition position, float gradient_scale, const EarlyUpdates* early_updates);
  std::array<double, 2> read_totals();
  LossTotals take_totals();

  RankState& rank_;
  const RowSplit& split_;
  const Architecture& model_;
  const Parameters& parameters_;
  size_t head_part_ = model_.parts().size() - 1;
  GatheredWeights weights_;
  Gradients gradients_;
  SharedRows shared_rows_;
  Bindings bindings_;
  BlockInputs inputs_;
  TokenFeed feed_;
  RoutingCounts routing_;
  std::vector<std::pair<Timestamp, Timestamp>> busy_;  // since the totals were taken
  int64_t tokens_ = 0;
  const EarlyUpdates* early_updates_ = nullptr;  // during a backward pass that has begun them
};

}  // namespace ballast
