#pragma once

#include <map>
#include <span>
#include <vector>

#include "trainer/plan/job.h"

// Divides the weights and the batch among the ranks, in proportion to their shares. The weights lie in segments, which
// are flat arrays of tensors, and each rank owns one range of each segment.
namespace ballast {

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

// The elements of a tensor that lie in a range of its segment: where they start in each, and how many they are.
struct Overlap {
  int64_t in_tensor = 0;
  int64_t in_range = 0;
  int64_t count = 0;
};

Overlap overlap(const Tensor& tensor, Range range);

// The ranks that together hold one copy of a segment, as seen by one of them, `rank`. A range's length depends only on
// its rank's share, so equal shares give equal ranges. Lengths are rounded up, so together the ranges may run past the
// segment's end.
class ShardGroup {
 public:
  ShardGroup(const Job& job, Sharding sharding, std::span<const double> state_shares, int rank, bool trainable);

  int size() const { return static_cast<int>(shares_.size()); }
  int leader() const { return leader_; }  // the group's lowest rank; the group that rank 0 leads is the one that saves
  bool spans_nodes() const { return spans_nodes_; }
  double fraction() const { return shares_[index_] / total_; }  // of each segment that this rank owns

  int64_t own_elements(const Segment& segment) const { return elements_for(segment, shares_[index_]); }
  int64_t padded_elements(const Segment& segment) const;     // the sum of all the ranges' lengths
  std::vector<int64_t> edges(const Segment& segment) const;  // where each range starts, and then where the last ends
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

// A rank's groups for frozen and for trained weights. They differ only with Sharding::replicate_frozen.
struct ShardGroups {
  ShardGroups(const Job& job, Sharding sharding, std::span<const double> state_shares, int rank)
      : frozen(job, sharding, state_shares, rank, false), trainable(job, sharding, state_shares, rank, true) {}

  const ShardGroup& of(const Segment& segment) const { return segment.trainable ? trainable : frozen; }

  ShardGroup frozen;
  ShardGroup trainable;
};

// How many of `rows` each rank takes so that the slowest finishes soonest, if the shares are the ranks' speeds. A
// smaller batch never gives any rank more rows.
std::vector<int64_t> divide_rows(int64_t rows, std::span<const double> batch_shares);

}  // namespace ballast
