// Stands in for the driver's NVML: eight GPUs, of which number i has i + 33 GiB free.
#include <cstdint>
#include <cstdio>

namespace {

unsigned number_of(const void* device) { return *static_cast<const unsigned*>(device); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are NVML's
extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 8;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = new unsigned(index);
  return 0;
}

int nvmlDeviceGetUUID(void* device, char* text, unsigned size) {
  return std::snprintf(text, size, "GPU-%uf00dcafe-0000", number_of(device)) < 0;
}

int nvmlDeviceGetName(void* /*device*/, char* text, unsigned size) {
  return std::snprintf(text, size, "NVIDIA A100-SXM4-40GB") < 0;
}

int nvmlDeviceGetMemoryInfo(void* device, uint64_t* total_free_used) {
  total_free_used[0] = uint64_t{40} << 30U;
  total_free_used[1] = uint64_t{number_of(device) + 33} << 30U;
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(void* /*device*/, int* major, int* minor) {
  *major = 8;
  *minor = 0;
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
