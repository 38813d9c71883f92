// Context parallelism: neighbouring ranks form a group that shares each row. Every layer works on the rank's own slice
// of the tokens, but for attention, where the rank takes all the tokens of its own heads, a few heads at a time.
#pragma once

#include <span>
#include <vector>

#include "trainer/plan/job.h"

namespace ballast {

// Query heads that one rank attends with at once, and the key heads that they read. They are whole groups of queries,
// or a part of one. A run of no heads stands for a turn that the rank sits out.
struct HeadRun {
  int64_t first = 0;
  int64_t count = 0;
  int64_t first_key = 0;
  int64_t keys = 0;
};

// What a rank's buffers and its time depend on, of its place in its group.
struct RowShare {
  // For one shape of attention.
  struct Heads {
    auto operator<=>(const Heads&) const = default;

    int64_t size = 0;         // of a head
    int64_t queries = 0;      // that the rank attends with at once, at most
    int64_t keys = 0;         // likewise
    int64_t widest_turn = 0;  // the query heads of all the group's ranks in one turn, at most
  };

  int64_t most_tokens(int64_t whole) const;  // in its slice of a micro-batch of up to this many
  auto operator<=>(const RowShare&) const = default;

  int64_t ranks = 1;
  int64_t weight = 1;
  int64_t total_weight = 1;
  double heads_fraction = 1;  // of attention's work
  std::vector<Heads> attentions;
};

class RowGroup {
 public:
  // The group of `rank`. If `group_size` doesn't divide the job's ranks, the last group is smaller.
  RowGroup(const Job& job, std::span<const double> batch_shares, int64_t group_size, int rank);

  int first_rank() const { return first_rank_; }
  int size() const { return static_cast<int>(weights_.size()); }
  int index() const { return index_; }
  const std::vector<int64_t>& weights() const { return weights_; }

  // Each rank's slice has at least one token, so `tokens` must be at least the group's size.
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
