#pragma once

#include <memory>
#include <vector>

#include "trainer/plan/buffers.h"

// The plan of a job: the settings that trade memory for speed, each rank's share of the work, and every buffer that the
// ranks (the training processes) will allocate.
namespace ballast {

// How the state (weights, gradients and optimizer state) and the batch are divided among the ranks. Ranks that need the
// same buffers are of one Kind, and nodes with the same memory and kinds of rank are of one NodeKind. Each kind is
// planned once, so a thousand like ranks take no longer to plan than a few.
struct Division {
  struct Kind {
    int first_rank;
    int count;  // of the ranks of this kind
    ShardGroups groups;
    RowShare row_share;
  };
  struct NodeKind {
    int first_node;
    int first_rank;
    std::vector<int> rank_kinds;  // for each of the node's ranks, an index into `kinds`
  };

  Division(const Job& job, const Settings& settings, std::vector<double> state, std::vector<double> batch);

  Workload workload(const Settings& settings, int rank) const { return {settings, rows[rank], most_rows}; }

  std::vector<double> state_shares;
  std::vector<double> batch_shares;
  std::vector<int64_t> rows;  // each rank's rows of a full batch; ranks that share rows each count all of them
  int64_t most_rows;          // the largest entry of `rows`
  std::vector<Kind> kinds;
  std::vector<int> kind_of_rank;
  std::vector<NodeKind> node_kinds;
  std::vector<int> kind_of_node;
};

// The buffers that a choice of settings needs, and whether they fit. A shortfall is a count of missing bytes.
struct Plan {
  Plan(const Job& job, const Settings& chosen, std::shared_ptr<const Division> divided);

  bool fits() const { return device_shortfall == 0 && host_shortfall == 0 && disk_shortfall == 0; }
  bool keeps_margin() const { return margin_shortfall == 0; }
  const RankBuffers& buffers_of(int rank) const { return buffers[division->kind_of_rank[rank]]; }
  int64_t node_bytes(int node) const;  // the host memory that the node's ranks need
  int64_t disk_bytes(int node) const;  // the space that the node's ranks need in offload.folder

  Settings settings;
  std::shared_ptr<const Division> division;
  std::vector<RankBuffers> buffers;  // for each kind of rank
  int64_t device_shortfall = 0;      // on the worst rank
  int64_t margin_shortfall = 0;      // the same, if each GPU is to keep Hardware::margin_bytes free
  int64_t host_shortfall = 0;        // on the worst node
  int64_t disk_shortfall = 0;        // on the worst node
  bool crowds_host = false;          // some node has less than a sixteenth of its memory left
  double step_seconds = 0;           // an estimate
};

// Searches the settings that the config leaves at auto, and returns the fastest plan that fits, or a slightly slower
// one that takes much less memory. If none fits, it returns the plan that comes nearest. The plan keeps each GPU's
// safety margin free if any settings allow that, and failing that a half or a quarter of the margin. The same job gives
// the same plan on every rank.
Plan make_plan(const Job& job);

// Whether make_plan's plan would fit. This is quicker than making the plan.
bool can_fit(const Job& job);

// The job's config, with what the plan chose in place of each auto.
Config resolved_config(const Job& job, const Plan& plan);

}  // namespace ballast
