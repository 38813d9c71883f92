#pragma once

#include <string>
#include <vector>

#include "io/files.h"

// Which cores each rank of a host gets. Its memory follows, since Linux places a page where it is first written.
namespace ballast {

// The allowed CPUs as whole cores, for each NUMA node.
struct Topology {
  using Core = std::vector<int>;

  // `root` is where /sys is.
  static Topology read(const std::vector<int>& allowed_cpus, const fs::path& root = "/");

  std::vector<std::vector<Core>> nodes;  // by their numbers; some may be empty
};

// -1 if the system doesn't say.
int numa_node_of(const std::string& pci_address, const fs::path& root = "/");

// Returns the CPUs for one of a host's ranks. `homes` has, for each rank, the NUMA node of its GPU, or -1. The ranks of
// a NUMA node divide its cores. If some node has too few, all ranks divide all the cores. The result is empty if there
// are more ranks than cores.
std::vector<int> cpus_for(size_t rank, const std::vector<int>& homes, const Topology& topology);

std::string describe_cpus(std::vector<int> cpus);  // "0-3,8"

}  // namespace ballast
