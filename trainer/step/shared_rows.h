#pragma once

#include "trainer/shard/rank_state.h"
#include "trainer/step/micro_batch.h"

namespace ballast {

// Attention for a group of ranks that share each row of the batch (context parallelism). Each rank holds a slice of the
// tokens, with all their heads. The ranks trade so that each has all the tokens of its own heads, compute attention,
// and trade the results back. Every rank of the group must make the same calls, and no other rank takes part.
//
// Heads travel in the number type of the rank that attends with them, so a V100 can share a row with an H100.
class SharedRows final : public SharedAttention {
 public:
  using Interval = std::pair<Timestamp, Timestamp>;

  explicit SharedRows(RankState& rank) : rank_(rank) {}

  void forward(const Heads& heads, Matrix y, Matrix log_sums, const AttentionSpec& spec) override;
  void backward(const Heads& heads, ConstMatrix y, ConstMatrix log_sums, ConstMatrix dy, const Heads& d_heads,
                const AttentionSpec& spec) override;

  // The routers' auxiliary loss needs sums over whole rows. Call this after the forward pass, to add up the ranks' sums
  // over their slices (Tokens::row_shares) and give every rank the totals.
  void sum_row_shares(const MicroBatch& batch);

  // The intervals in which the compute stream waited for the other ranks, since the last call.
  std::vector<Interval> take_waits() { return std::exchange(waits_, {}); }

 private:
  class Turn;

  void for_turns(const Heads& heads, const AttentionSpec& spec, const std::function<void(const Turn&)>& work);
  // Later work on the compute stream sees what was received. A rank's trade with itself is a copy.
  void exchange(std::vector<Trade> trades);

  RankState& rank_;
  const RowGroup& group_ = rank_.row_group;
  const ActivationBuffers& buffers_ = rank_.buffers.activations;
  std::vector<Interval> waits_;
};

}  // namespace ballast
