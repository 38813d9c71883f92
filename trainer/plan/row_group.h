// Context parallelism: neighbouring ranks form a group that shares each row (a sequence of tokens) of a batch. In every
// layer but attention, a rank works on its own slice of the tokens. In attention, a rank takes all the tokens of its
// own heads. It does so a few heads at a time, and each such round of the group is a turn.
#pragma once

#include <span>
#include <vector>

#include "trainer/plan/job.h"

namespace ballast {

// The consecutive query heads that one rank computes in one turn, and the key heads that they read. The run has either
// all the query heads of each of its key heads, or some of the query heads of a single key head. A count of 0 means
// that the rank sits the turn out.
struct HeadRun {
  int64_t first = 0;
  int64_t count = 0;
  int64_t first_key = 0;
  int64_t keys = 0;
};

// A rank's share of its group's work, in as much detail as the plan needs for the rank's buffers and time. The default
// value is for a rank that shares its rows with no other.
struct RowShare {
  // For one shape of attention.
  struct Heads {
    auto operator<=>(const Heads&) const = default;

    int64_t size = 0;         // of a head
    int64_t queries = 0;      // the most query heads that the rank has in one turn
    int64_t keys = 0;         // the most key heads that the rank has in one turn
    int64_t widest_turn = 0;  // the most query heads that the whole group has in one turn
  };

  // The most tokens in the rank's slice of a micro-batch of up to `whole` tokens.
  int64_t most_tokens(int64_t whole) const;
  auto operator<=>(const RowShare&) const = default;

  int64_t ranks = 1;   // in the group
  int64_t weight = 1;  // the rank gets about weight / total_weight of the tokens and of the heads
  int64_t total_weight = 1;
  double heads_fraction = 1;  // the rank's fraction of attention's work
  std::vector<Heads> attentions;
};

// Divides the tokens and the heads among one group's ranks, in proportion to their batch shares.
class RowGroup {
 public:
  // The group of `rank`. If `group_size` doesn't divide the job's ranks, the last group is smaller.
  RowGroup(const Job& job, std::span<const double> batch_shares, int64_t group_size, int rank);

  int first_rank() const { return first_rank_; }
  int size() const { return static_cast<int>(weights_.size()); }
  int index() const { return index_; }  // of the constructor's `rank`, within the group
  const std::vector<int64_t>& weights() const { return weights_; }

  // Where each rank's slice starts, and then where the last slice ends. Every slice has at least one token, so `tokens`
  // must be at least the group's size.
  std::vector<int64_t> token_edges(int64_t tokens) const;
  // For each turn, the heads of each rank.
  std::vector<std::vector<HeadRun>> turns(int64_t heads, int64_t key_heads) const;
  std::vector<RowShare> shares() const;  // of each rank

 private:
  int64_t heads_at_once(int64_t queries_per_key) const;

  const Job* job_;
  int first_rank_;
  int index_;
  std::vector<int64_t> weights_;  // the ranks' batch shares, as whole numbers
  int64_t total_weight_ = 0;
};

// For each group, the sum of its ranks' shares.
std::vector<double> shares_of_groups(std::span<const double> batch_shares, int64_t group_size);

}  // namespace ballast
