#include "trainer/plan/row_group.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "trainer/plan/limits.h"

namespace ballast {

int64_t RowShare::most_tokens(int64_t whole) const {
  return 1 + divide_up(std::max<int64_t>(0, whole - ranks) * weight, total_weight);
}

RowGroup::RowGroup(const Job& job, std::span<const double> batch_shares, int64_t group_size, int rank)
    : job_(&job), first_rank_(rank - rank % static_cast<int>(group_size)), index_(rank - first_rank_) {
  const auto own = batch_shares.subspan(first_rank_, std::min(group_size, std::ssize(batch_shares) - first_rank_));
  const double largest = std::ranges::max(own);
  for (const double share : own)
    total_weight_ += weights_.emplace_back(largest > 0 ? std::lround(1024 * share / largest) : 1);
}

std::vector<int64_t> RowGroup::token_edges(int64_t tokens) const {
  std::vector<int64_t> edges{0};
  for (int64_t before = 0; const int64_t weight : weights_) {
    before += weight;
    edges.push_back(std::ssize(edges) + (tokens - size()) * before / total_weight_);
  }
  return edges;
}

// As few as keep the processor busy. A GPU needs 65,536 queries for that, and a CPU a key head for each thread.
int64_t RowGroup::heads_at_once(int64_t queries_per_key) const {
  if (job_->hardware.kind != DeviceKind::cpu) return divide_up(65536, job_->config.data.sequence_len);
  const int threads = job_->hardware.ranks[first_rank_].threads;
  return threads == 1 ? 1 : threads * queries_per_key;
}

std::vector<std::vector<HeadRun>> RowGroup::turns(int64_t heads, int64_t key_heads) const {
  const int64_t per_key = heads / key_heads;
  const int64_t most = heads_at_once(per_key);
  std::vector<std::vector<HeadRun>> all;
  int64_t head = 0;
  int64_t before = 0;
  for (int member = 0; member < size(); ++member) {
    before += weights_[member];
    const int64_t end = (heads * before + total_weight_ / 2) / total_weight_;
    for (size_t turn = 0; head < end; ++turn) {
      const int64_t room = std::min(most, end - head);
      const int64_t whole_groups = head % per_key == 0 ? room / per_key : 0;
      const int64_t count = whole_groups > 0 ? whole_groups * per_key : std::min(room, per_key - head % per_key);
      if (turn == all.size()) all.emplace_back(size());
      all[turn][member] = {head, count, head / per_key, std::max<int64_t>(1, whole_groups)};
      head += count;
    }
  }
  return all;
}

std::vector<RowShare> RowGroup::shares() const {
  if (size() == 1) return {RowShare()};
  std::set<std::array<int64_t, 3>> shapes;
  for (const Declared& part : job_->model.parts())
    for (const DeclaredAttention& it : part.attentions) shapes.insert({it.heads, it.key_heads, it.head_size});
  std::vector<RowShare> all;
  all.reserve(weights_.size());
  for (const int64_t weight : weights_) all.push_back({size(), weight, total_weight_, 0});
  for (const auto& [heads, key_heads, head_size] : shapes) {
    for (RowShare& share : all) share.attentions.push_back({head_size});
    std::vector<int64_t> own_heads(all.size());
    for (const std::vector<HeadRun>& turn : turns(heads, key_heads)) {
      int64_t width = 0;
      for (const HeadRun& run : turn) width += run.count;
      for (int member = 0; member < size(); ++member) {
        RowShare::Heads& it = all[member].attentions.back();
        it = {head_size, std::max(it.queries, turn[member].count), std::max(it.keys, turn[member].keys),
              std::max(it.widest_turn, width)};
        own_heads[member] += turn[member].count;
      }
    }
    for (int member = 0; member < size(); ++member)
      all[member].heads_fraction +=
          static_cast<double>(own_heads[member]) / static_cast<double>(heads * std::ssize(shapes));
  }
  return all;
}

std::vector<double> shares_of_groups(std::span<const double> batch_shares, int64_t group_size) {
  std::vector<double> sums(divide_up(std::ssize(batch_shares), group_size));
  for (int64_t rank = 0; rank < std::ssize(batch_shares); ++rank) sums[rank / group_size] += batch_shares[rank];
  return sums;
}

}  // namespace ballast
