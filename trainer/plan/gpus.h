#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

// A model of GPU, or a CPU core. The rates are peaks, and are used only to estimate a step's time.
struct Processor {
  bool has_bf16() const { return capability >= 80; }
  auto operator<=>(const Processor&) const = default;

  std::string name;
  int64_t usable_bytes;
  int capability;     // CUDA's compute capability: 80 for sm_80
  double half_flops;  // in bf16 or fp16
  double fp32_flops;
  double memory_rate;            // bytes a second, like those below
  double host_link_rate;         // between the GPU and host memory
  double peer_link_rate;         // between two GPUs of a node
  double network_rate = 12.5e9;  // between nodes: 100 Gbit/s
};

// Returns a copy that lasts as long as the process. Equal processors get the same copy, so they can be compared by
// address.
const Processor* interned(const Processor& processor);

const std::vector<Processor>& known_gpus();

// Whether code that is compiled for `architectures`, a list like "7.0 8.6 9.0+PTX", runs on a GPU of that capability.
// An empty list, or one with a name such as "Ampere", rules nothing out.
bool runs_on(std::string_view architectures, int capability);

// A GPU of this machine.
struct Gpu {
  std::string id;
  std::string name;  // as the driver reports it
  int capability = 0;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;   // before a rank creates its CUDA context
  std::string pci_address;  // as sysfs spells it; empty if it is unknown
};

// The entry of known_gpus() that matches the GPU's name and size. An unknown GPU gets a Processor under its own name,
// with the rates of a known GPU of the nearest generation.
const Processor* processor_of(const Gpu& gpu);

// Lists this machine's GPUs that CUDA_VISIBLE_DEVICES allows. It asks NVML, if that is installed, and creates no CUDA
// context.
std::vector<Gpu> local_gpus();

// Chooses a GPU for each rank of a node, as an index into that rank's list in `visible_ids`. Ranks that see the fewest
// GPUs choose first, and each takes the first of its GPUs that is still free. If none is free, the rank gets no GPU, or
// with `may_share` the least used one.
std::vector<std::optional<int>> assign_gpus(const std::vector<std::vector<std::string>>& visible_ids, bool may_share);

}  // namespace ballast
