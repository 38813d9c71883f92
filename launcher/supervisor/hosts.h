#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/config/config.h"
#include "slurm/allocation.h"

namespace ballast {

// A node whose `tasks` are the ranks that it has room for, or 0 while that isn't known.
using Host = slurm::Node;

// The hosts of one launch, in the order of their ranks. Each has as many as its `tasks`.
using Placement = std::vector<Host>;

int rank_count(const Placement& placement);
std::vector<std::string> hosts_of_ranks(const Placement& placement);
bool is_same(const Placement& a, const Placement& b);
bool spans_jobs(const Placement& placement);
std::string describe(const Placement& placement);  // "4 ranks on n1, n2"

// Lines of `NAME` or `NAME slots=N`, as mpirun and DeepSpeed read them. A name that stands twice adds up.
std::vector<Host> read_hostfile(const fs::path& path);

// Fills the hosts; or deals out `ranks`, one to each in turn, as far as they have room.
Placement place(std::vector<Host> hosts, std::optional<int> ranks);

// Returns the nodes that `groups` describe as seats: stand-ins for hosts, named "GROUP.INDEX". They let a config's
// lists, which have an entry for each rank, be matched to whichever hosts a run that grows has.
Placement seats_of(const std::vector<NodeGroup>& groups);
std::string seat_name(size_t group, int64_t index);

// The config's lists, such as batch_shares, have an entry for each rank of `first`. Returns the `--set` values that fit
// those lists to the ranks of `now`.
std::vector<std::string> lists_for(const Config& config, const Placement& first, const Placement& now);

}  // namespace ballast
