#include <algorithm>
#include <map>
#include <tuple>

#include "trainer/plan/plan.h"

namespace ballast {

Division::Division(const Job& job, Sharding sharding, std::vector<double> state, std::vector<double> batch)
    : state_shares(std::move(state)),
      batch_shares(std::move(batch)),
      rows(divide_rows(job.global_batch_size(), batch_shares)),
      most_rows(std::ranges::max(rows)) {
  const Hardware& hardware = job.hardware;
  std::vector<std::vector<int>> ranks_of_node(hardware.node_memory.size());
  for (int rank = 0; rank < hardware.rank_count(); ++rank) ranks_of_node[hardware.ranks[rank].node].push_back(rank);

  std::map<std::tuple<RankHardware, double, int64_t, std::vector<double>>, int> known_ranks;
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
      const auto [found, is_new] = known_ranks.try_emplace({anywhere, state_shares[rank], rows[rank], node_shares},
                                                           static_cast<int>(kinds.size()));
      if (is_new) kinds.push_back({rank, 0, ShardGroups(job, sharding, state_shares, rank)});
      ++kinds[found->second].count;
      rank_kinds.push_back(kind_of_rank[rank] = found->second);
    }
    const auto [found, is_new] =
        known_nodes.try_emplace({hardware.node_memory[node], rank_kinds}, static_cast<int>(node_kinds.size()));
    if (is_new) node_kinds.push_back({node, rank_kinds});
    kind_of_node.push_back(found->second);
  }
}

}  // namespace ballast
