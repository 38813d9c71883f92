#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

// A kind of GPU, or a CPU core. The rates are peaks, and serve only the estimate of a step's time.
struct Processor {
  bool has_bf16() const { return capability >= 80; }
  auto operator<=>(const Processor&) const = default;

  std::string name;
  int64_t usable_bytes;
  int capability;  // 80 for sm_80
  double half_flops;
  double fp32_flops;
  double memory_rate;  // bytes a second, like those below
  double host_link_rate;
  double peer_link_rate;
  double network_rate = 12.5e9;  // between nodes: 100 Gbit/s
};

// One copy of each, for the life of the process, so that ranks can be compared by its address.
const Processor* interned(const Processor& processor);

const std::vector<Processor>& known_gpus();

// Whether code that is compiled for `architectures`, a list like "7.0 8.6 9.0+PTX", runs on a GPU of that capability.
// An empty list, or one with a name such as "Ampere", rules nothing out.
bool runs_on(std::string_view architectures, int capability);

// A GPU of this machine.
struct Gpu {
  std::string id;
  std::string name;  // the driver's
  int capability = 0;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;   // before a rank's own context
  std::string pci_address;  // as sysfs spells it; empty if it is unknown
};

// The known GPU of that name; or else one of its own name, with the rates of its generation.
const Processor* processor_of(const Gpu& gpu);

// Asks NVML, if it is installed, without opening a context. It keeps to CUDA_VISIBLE_DEVICES.
std::vector<Gpu> local_gpus();

// Gives each rank of a node the first GPU that it sees and no earlier rank has, as its place in that rank's own list.
// A rank that is left without has none, unless ranks may share, in which case it joins the least used.
std::vector<std::optional<int>> assign_gpus(const std::vector<std::vector<std::string>>& visible_ids, bool may_share);

}  // namespace ballast
