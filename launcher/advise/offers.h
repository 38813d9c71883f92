#pragma once

#include "io/config/config.h"
#include "slurm/control.h"

namespace ballast {

// Like nodes that a job could ask for.
struct Offer {
  NodeGroup most;          // as many of the nodes as one job may have, each with all of its GPUs
  std::string gres_type;   // Slurm's name for the GPU, if it has one
  std::string time_limit;  // of the partition; empty if it is unknown
};

struct Offers {
  std::vector<Offer> all;
  std::vector<std::string> notes;  // sentences on what was assumed or left out
};

// Groups a cluster's usable nodes by partition, GPU and memory. A GPU's model is read from the type of its GRES, or
// else from the node's features.
Offers offers_in(const std::vector<slurm::PartitionNode>& nodes);

// The config's `cluster.nodes` if it has any; otherwise Slurm's nodes, within `slurm.partition` if that is set.
Offers offers_for(const Config& config);

}  // namespace ballast
