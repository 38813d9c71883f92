#pragma once

#include <map>
#include <span>
#include <vector>

#include "trainer/plan/job.h"

namespace ballast {

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

// The part of a tensor that lies in a range of its segment.
struct Overlap {
  int64_t in_tensor = 0;
  int64_t in_range = 0;
  int64_t count = 0;
};

Overlap overlap(const Tensor& tensor, Range range);

// The ranks that together hold one copy of a segment, as one of them sees it. A range's length follows from its rank's
// share alone, so equal shares give equal ranges; together they may run past the segment's end.
class ShardGroup {
 public:
  ShardGroup(const Job& job, Sharding sharding, std::span<const double> state_shares, int rank, bool trainable);

  int size() const { return static_cast<int>(shares_.size()); }
  int leader() const { return leader_; }  // its lowest rank. The group that rank 0 leads is the one that saves
  bool spans_nodes() const { return spans_nodes_; }
  double fraction() const { return shares_[index_] / total_; }

  int64_t own_elements(const Segment& segment) const { return elements_for(segment, shares_[index_]); }
  int64_t padded_elements(const Segment& segment) const;
  std::vector<int64_t> edges(const Segment& segment) const;  // one more than there are ranks
  Range own_range(const Segment& segment) const { return {edges(segment)[index_], own_elements(segment)}; }

 private:
  int64_t elements_for(const Segment& segment, double share) const;

  std::vector<double> shares_;
  std::map<double, int> ranks_with_share_;
  double total_ = 0;
  int index_ = 0;
  int leader_ = 0;
  bool spans_nodes_ = false;
};

struct ShardGroups {
  ShardGroups(const Job& job, Sharding sharding, std::span<const double> state_shares, int rank)
      : frozen(job, sharding, state_shares, rank, false), trainable(job, sharding, state_shares, rank, true) {}

  const ShardGroup& of(const Segment& segment) const { return segment.trainable ? trainable : frozen; }

  ShardGroup frozen;
  ShardGroup trainable;
};

// How many of `rows` each rank takes so that the slowest finishes soonest. Fewer rows never give a rank more.
std::vector<int64_t> divide_rows(int64_t rows, std::span<const double> batch_shares);

}  // namespace ballast
