#pragma once

#include "launcher/growth/wish.h"
#include "trainer/plan/plan.h"

namespace ballast {

// What to ask of Slurm, so that a job also fits the fewer nodes that it may start on or be left with.
struct Sizing {
  int64_t fewest_nodes;              // the fewest that the job was found to fit, but at least min_nodes
  std::vector<int64_t> host_memory;  // for a node of each group: the worst plan's, with room to offload more
  Counts smallest;                   // the fewest nodes that it fits: of one group, if any will do
};

// Fixes the device in `config`, so that the job can't fall back to the CPU, and returns the hardware to plan for. A
// simulated device takes the GPUs of `groups`, unless the config names others.
Hardware settle_hardware(Config& config, const std::vector<NodeGroup>& groups);

// `job` is on all the nodes of `groups`, and `plan` fits it.
Sizing size_job(const Job& job, const Plan& plan, const std::vector<NodeGroup>& groups);

// Whether the run can spare `some` of its `nodes`: the plan gives them no rows, and would be nearly as fast without
// them.
bool has_no_work_for(Config config, const Counts& nodes, const Counts& some);

}  // namespace ballast
