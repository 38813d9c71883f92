#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <source_location>

#include "trainer/device/device.h"

namespace ballast::cuda {

// Throws a Failure that names the error and the call's place.
void check(cudaError_t status, std::source_location caller = std::source_location::current());

// After an error, destroying fails too, which says nothing new.
template <auto destroy>
struct Destroy {
  template <typename Handle>
  void operator()(Handle handle) const {
    destroy(handle);
  }
};

template <typename Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;
using DeviceMemory = Owned<void*, cudaFree>;

DeviceMemory allocate(int64_t bytes);

// What NCCL needs of the device.
class CudaDevice : public Device {
 public:
  virtual cudaStream_t native(Stream stream) const = 0;
  // While the host waits for the device, it calls `poll` now and then, for as long as that lives. It may throw.
  virtual void watch(std::weak_ptr<const std::function<void()>> poll) = 0;
};

// On `stream`, which must also be LibTorch's current one.
std::unique_ptr<Kernels> make_kernels(const DeviceSetup& setup, cudaStream_t stream);

// Makes LibTorch use the stream from this thread, and allocate from gpu::Scratch in place of its caching allocator.
void attach_libtorch(int index, cudaStream_t stream);
void detach_libtorch(int index);

}  // namespace ballast::cuda
