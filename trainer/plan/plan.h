#pragma once

#include <memory>
#include <vector>

#include "trainer/plan/buffers.h"

namespace ballast {

// How the state and the batch are divided between the ranks. Ranks of one kind have the same buffers, and nodes of one
// kind the same ranks, so planning takes no longer for a thousand of them.
struct Division {
  struct Kind {
    int first_rank;
    int count;
    ShardGroups groups;
    RowShare row_share;
  };
  struct NodeKind {
    int first_node;
    int first_rank;
    std::vector<int> rank_kinds;
  };

  Division(const Job& job, const Settings& settings, std::vector<double> state, std::vector<double> batch);

  Workload workload(const Settings& settings, int rank) const { return {settings, rows[rank], most_rows}; }

  std::vector<double> state_shares;
  std::vector<double> batch_shares;
  std::vector<int64_t> rows;  // of a whole global batch, for each rank; ranks that share rows each count them
  int64_t most_rows;
  std::vector<Kind> kinds;
  std::vector<int> kind_of_rank;
  std::vector<NodeKind> node_kinds;
  std::vector<int> kind_of_node;
};

struct Plan {
  Plan(const Job& job, const Settings& chosen, std::shared_ptr<const Division> divided);

  bool fits() const { return device_shortfall == 0 && host_shortfall == 0 && disk_shortfall == 0; }
  bool keeps_margin() const { return margin_shortfall == 0; }
  const RankBuffers& buffers_of(int rank) const { return buffers[division->kind_of_rank[rank]]; }
  int64_t node_bytes(int node) const;
  int64_t disk_bytes(int node) const;

  Settings settings;
  std::shared_ptr<const Division> division;
  std::vector<RankBuffers> buffers;  // for each kind of rank
  int64_t device_shortfall = 0;      // on the worst rank
  int64_t margin_shortfall = 0;      // the same, with each GPU's margin kept free
  int64_t host_shortfall = 0;        // on the worst node
  int64_t disk_shortfall = 0;        // likewise
  bool crowds_host = false;          // some node has less than a sixteenth of its memory left
  double step_seconds = 0;           // an estimate
};

// Searches the settings that the config leaves at auto, for the fastest plan that fits; or, if none does, the one that
// comes nearest. It keeps each GPU's margin free if any settings allow that, and else a half or a quarter of it if they
// allow that. The same job gives the same plan on every rank.
Plan make_plan(const Job& job);

// Whether make_plan's plan would fit, found more quickly.
bool can_fit(const Job& job);

// The job's config, with what the plan chose in place of each auto.
Config resolved_config(const Job& job, const Plan& plan);

}  // namespace ballast
