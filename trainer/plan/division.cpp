#include <algorithm>
#include <map>
#include <tuple>

#include "trainer/plan/plan.h"

namespace ballast {

namespace {

std::vector<int64_t> rows_of_ranks(const Job& job, std::span<const double> batch_shares, int64_t row_ranks) {
  const std::vector<int64_t> of_groups =
      divide_rows(job.global_batch_size(), shares_of_groups(batch_shares, row_ranks));
  std::vector<int64_t> rows(batch_shares.size());
  for (int64_t rank = 0; rank < std::ssize(rows); ++rank) rows[rank] = of_groups[rank / row_ranks];
  return rows;
}

std::vector<RowShare> row_shares_of_ranks(const Job& job, std::span<const double> batch_shares, int64_t row_ranks) {
  if (row_ranks == 1) return std::vector<RowShare>(batch_shares.size());
  std::map<std::pair<std::vector<int64_t>, int>, std::vector<RowShare>> known;
  std::vector<RowShare> all;
  while (all.size() < batch_shares.size()) {
    const RowGroup group(job, batch_shares, row_ranks, static_cast<int>(all.size()));
    std::vector<RowShare>& shares = known[{group.weights(), job.hardware.ranks[all.size()].threads}];
    if (shares.empty()) shares = group.shares();
    all.insert(all.end(), shares.begin(), shares.end());
  }
  return all;
}

}  // namespace

Division::Division(const Job& job, const Settings& settings, std::vector<double> state, std::vector<double> batch)
    : state_shares(std::move(state)),
      batch_shares(std::move(batch)),
      rows(rows_of_ranks(job, batch_shares, settings.row_ranks)),
      most_rows(std::ranges::max(rows)) {
  const Hardware& hardware = job.hardware;
  const Sharding sharding = settings.sharding;
  const std::vector<RowShare> row_shares = row_shares_of_ranks(job, batch_shares, settings.row_ranks);
  std::vector<std::vector<int>> ranks_of_node(hardware.node_memory.size());
  for (int rank = 0; rank < hardware.rank_count(); ++rank) ranks_of_node[hardware.ranks[rank].node].push_back(rank);

  std::map<std::tuple<RankHardware, double, int64_t, std::vector<double>, RowShare>, int> known_ranks;
  std::map<std::pair<int64_t, std::vector<int>>, int> known_nodes;
  kind_of_rank.resize(hardware.ranks.size());
  for (int node = 0; node < std::ssize(ranks_of_node); ++node) {
    std::vector<double> node_shares;
    if (sharding == Sharding::node)
      for (const int rank : ranks_of_node[node]) node_shares.push_back(state_shares[rank]);
    std::vector<int> rank_kinds;
    for (const int rank : ranks_of_node[node]) {
      RankHardware anywhere = hardware.ranks[rank];
      anywhere.node = 0;
      const auto [found, is_new] = known_ranks.try_emplace(
          {anywhere, state_shares[rank], rows[rank], node_shares, row_shares[rank]}, static_cast<int>(kinds.size()));
      if (is_new) kinds.push_back({rank, 0, ShardGroups(job, sharding, state_shares, rank), row_shares[rank]});
      ++kinds[found->second].count;
      rank_kinds.push_back(kind_of_rank[rank] = found->second);
    }
    const auto [found, is_new] =
        known_nodes.try_emplace({hardware.node_memory[node], rank_kinds}, static_cast<int>(node_kinds.size()));
    if (is_new) node_kinds.push_back({node, ranks_of_node[node].front(), rank_kinds});
    kind_of_node.push_back(found->second);
  }
}

}  // namespace ballast
