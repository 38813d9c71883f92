#pragma once

#include "trainer/shard/rank_state.h"
#include "trainer/step/micro_batch.h"

namespace ballast {

// What crosses between the ranks of a group that shares rows. For attention they trade their own tokens of all the
// heads for all the tokens of their own heads, and then trade the results back. Every rank of the group makes the same
// calls, and no other rank takes part.
//
// Heads travel in the number type of the rank that attends with them, so a V100 can share a row with an H100.
class SharedRows final : public SharedAttention {
 public:
  using Interval = std::pair<Timestamp, Timestamp>;

  explicit SharedRows(RankState& rank) : rank_(rank) {}

  void forward(const Heads& heads, Matrix y, Matrix log_sums, const AttentionSpec& spec) override;
  void backward(const Heads& heads, ConstMatrix y, ConstMatrix log_sums, ConstMatrix dy, const Heads& d_heads,
                const AttentionSpec& spec) override;

  // After the forward pass, gives every rank the whole rows' sums for the routers' auxiliary loss.
  void sum_row_shares(const MicroBatch& batch);

  // When the compute stream has waited for the other ranks, since the last call.
  std::vector<Interval> take_waits() { return std::exchange(waits_, {}); }

 private:
  class Turn;

  void for_turns(const Heads& heads, const AttentionSpec& spec, const std::function<void(const Turn&)>& work);
  // The compute stream's later work sees what has come. A rank's trade with itself is a copy.
  void exchange(std::vector<Trade> trades);

  RankState& rank_;
  const RowGroup& group_ = rank_.row_group;
  const ActivationBuffers& buffers_ = rank_.buffers.activations;
  std::vector<Interval> waits_;
};

}  // namespace ballast
