// NVML comes with the driver. It is loaded at run time, so that `ballast` also starts where there is none.
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <sstream>

#include "trainer/plan/gpus.h"

namespace ballast {
namespace {

class Nvml {
 public:
  Nvml() : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW), dlclose), started_(call("nvmlInit_v2")) {}
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() {
    if (started_) call("nvmlShutdown");
  }

  std::vector<Gpu> gpus() const {
    std::vector<Gpu> found;
    unsigned count = 0;
    if (!started_ || !call("nvmlDeviceGetCount_v2", &count)) return found;
    for (unsigned index = 0; index < count; ++index) {
      void* device = nullptr;
      std::array<char, 96> id{};
      std::array<char, 96> name{};
      std::array<unsigned long long, 3> memory{};  // total, free and used
      int major = 0;
      int minor = 0;
      // One that the job's cgroup hides fails here, and CUDA doesn't count it either.
      if (call("nvmlDeviceGetHandleByIndex_v2", index, &device) && call("nvmlDeviceGetUUID", device, id.data(), 96U) &&
          call("nvmlDeviceGetName", device, name.data(), 96U) &&
          call("nvmlDeviceGetMemoryInfo", device, memory.data()) &&
          call("nvmlDeviceGetCudaComputeCapability", device, &major, &minor))
        found.push_back({id.data(), name.data(), 10 * major + minor, static_cast<int64_t>(memory[0]),
                         static_cast<int64_t>(memory[1]), pci_address(device)});
    }
    return found;
  }

 private:
  std::string pci_address(void* device) const {
    struct {
      std::array<char, 16> legacy_id;
      unsigned domain, bus, slot;
      std::array<char, 64> rest;
    } info{};
    if (!call("nvmlDeviceGetPciInfo_v3", device, &info)) return "";
    return fmt::format("{:04x}:{:02x}:{:02x}.0", info.domain, info.bus, info.slot);
  }

  template <typename... Arguments>
  bool call(const char* name, Arguments... arguments) const {
    void* function = library_ ? dlsym(library_.get(), name) : nullptr;
    return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

  std::unique_ptr<void, int (*)(void*)> library_;
  bool started_;
};

// As CUDA reads the list: numbers, or the starts of UUIDs, up to the first that names no GPU.
std::vector<Gpu> listed(const std::vector<Gpu>& all, const std::string& list) {
  std::vector<Gpu> visible;
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
    const auto named = std::ranges::find_if(all, [&](const Gpu& gpu) {
      return entry.starts_with("GPU-") ? gpu.id.starts_with(entry) : entry == std::to_string(&gpu - all.data());
    });
    if (named == all.end()) break;
    visible.push_back(*named);
  }
  return visible;
}

}  // namespace

std::vector<Gpu> local_gpus() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  return list == nullptr ? Nvml().gpus() : listed(Nvml().gpus(), list);
}

}  // namespace ballast
