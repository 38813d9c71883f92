#include "trainer/plan/shares.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

namespace ballast {

Overlap overlap(const Tensor& tensor, Range range) {
  const int64_t first = std::max(tensor.offset, range.first);
  const int64_t end = std::min(tensor.offset + tensor.elements(), range.end());
  return first < end ? Overlap{first - tensor.offset, first - range.first, end - first} : Overlap{};
}

ShardGroup::ShardGroup(const Job& job, Sharding sharding, std::span<const double> state_shares, int rank,
                       bool trainable) {
  const auto& ranks = job.hardware.ranks;
  for (int other = 0; other < job.hardware.rank_count(); ++other) {
    const bool same_node = ranks[other].node == ranks[rank].node;
    if (sharding == Sharding::node && !same_node) continue;
    if (sharding == Sharding::replicate_frozen && !trainable && other != rank) continue;
    if (shares_.empty()) leader_ = other;
    if (other == rank) index_ = size();
    spans_nodes_ = spans_nodes_ || !same_node;
    shares_.push_back(state_shares[other]);
  }
  // A group holds a whole copy even if none of its ranks was given a share.
  if (std::ranges::max(shares_) == 0) std::ranges::fill(shares_, 1);
  for (const double share : shares_) ++ranks_with_share_[share];
  total_ = std::accumulate(shares_.begin(), shares_.end(), 0.0);
}

int64_t ShardGroup::elements_for(const Segment& segment, double share) const {
  const int64_t block = segment.format.block_elements();
  const int64_t blocks = segment.elements / block;
  return block * std::min(blocks, static_cast<int64_t>(std::ceil(static_cast<double>(blocks) * share / total_)));
}

int64_t ShardGroup::padded_elements(const Segment& segment) const {
  int64_t elements = 0;
  for (const auto& [share, ranks] : ranks_with_share_) elements += ranks * elements_for(segment, share);
  return elements;
}

std::vector<int64_t> ShardGroup::edges(const Segment& segment) const {
  std::vector<int64_t> found{0};
  for (const double share : shares_) found.push_back(found.back() + elements_for(segment, share));
  return found;
}

std::vector<int64_t> divide_rows(int64_t rows, std::span<const double> batch_shares) {
  using Finish = std::pair<double, size_t>;  // when a rank would finish with one more row
  std::priority_queue<Finish, std::vector<Finish>, std::greater<>> soonest;
  for (size_t rank = 0; rank < batch_shares.size(); ++rank)
    if (batch_shares[rank] > 0) soonest.emplace(1 / batch_shares[rank], rank);
  std::vector<int64_t> counts(batch_shares.size());
  for (int64_t row = 0; row < rows; ++row) {
    const size_t rank = soonest.top().second;
    soonest.pop();
    soonest.emplace(static_cast<double>(++counts[rank] + 1) / batch_shares[rank], rank);
  }
  return counts;
}

}  // namespace ballast
