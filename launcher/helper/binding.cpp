#include "launcher/helper/binding.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <map>

namespace ballast {
namespace {

using Core = Topology::Core;

int first_number_in(const fs::path& file, int otherwise) {
  int number = 0;
  return std::ifstream(file) >> number ? number : otherwise;
}

size_t node_of_cpu(const fs::path& cpu_folder) {
  std::error_code error;
  for (fs::directory_iterator at(cpu_folder, error); at != fs::directory_iterator(); at.increment(error))
    if (const std::string name = at->path().filename(); name.starts_with("node"))
      return std::strtoul(name.c_str() + 4, nullptr, 10);
  return 0;
}

std::vector<int> part_of(const std::vector<Core>& cores, size_t part, size_t parts) {
  std::vector<int> cpus;
  for (size_t core = cores.size() * part / parts; core < cores.size() * (part + 1) / parts; ++core)
    cpus.insert(cpus.end(), cores[core].begin(), cores[core].end());
  return cpus;
}

}  // namespace

Topology Topology::read(const std::vector<int>& allowed_cpus, const fs::path& root) {
  std::map<std::pair<size_t, int>, Core> cores;  // by node and first sibling
  for (const int cpu : allowed_cpus) {
    const fs::path folder = root / fmt::format("sys/devices/system/cpu/cpu{}", cpu);
    cores[{node_of_cpu(folder), first_number_in(folder / "topology/thread_siblings_list", cpu)}].push_back(cpu);
  }
  Topology topology;
  for (auto& [place, core] : cores) {
    topology.nodes.resize(place.first + 1);
    topology.nodes.back().push_back(std::move(core));
  }
  return topology;
}

int numa_node_of(const std::string& pci_address, const fs::path& root) {
  return pci_address.empty() ? -1 : first_number_in(root / "sys/bus/pci/devices" / pci_address / "numa_node", -1);
}

std::vector<int> cpus_for(size_t rank, const std::vector<int>& homes, const Topology& topology) {
  std::vector<Core> all;
  for (const std::vector<Core>& node : topology.nodes) all.insert(all.end(), node.begin(), node.end());
  if (all.size() < homes.size()) return {};
  const auto has_room = [&](int home) {
    return home >= 0 && home < std::ssize(topology.nodes) &&
           std::ranges::count(homes, home) <= std::ssize(topology.nodes[home]);
  };
  if (!std::ranges::all_of(homes, has_room)) return part_of(all, rank, homes.size());
  const int home = homes[rank];
  return part_of(topology.nodes[home], std::ranges::count(std::span(homes).first(rank), home),
                 std::ranges::count(homes, home));
}

std::string describe_cpus(std::vector<int> cpus) {
  std::ranges::sort(cpus);
  std::string text;
  for (size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] == cpus[last] + 1) ++last;
    text += fmt::format("{}{}", text.empty() ? "" : ",", cpus[first]);
    if (last > first) text += fmt::format("-{}", cpus[last]);
  }
  return text;
}

}  // namespace ballast
