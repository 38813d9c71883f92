#pragma once

#include <cuda_runtime_api.h>

#include <exception>
#include <memory>
#include <source_location>

#include "trainer/device/device.h"
#include "trainer/device/pages.h"

// Thin wrappers over CUDA's runtime, and the declarations that the files of trainer/cuda share.
namespace ballast::cuda {

// Unless `status` is success, throws a Failure that names the error and the caller's file and line.
void check(cudaError_t status, std::source_location caller = std::source_location::current());

// A deleter for CUDA's handles. Destroying one may wait for the GPU, and so for a collective call that will never end.
// So while an exception is unwinding the stack, the handle is left for the process's exit to free.
template <auto destroy>
struct Destroy {
  template <typename Handle>
  void operator()(Handle handle) const {
    if (std::uncaught_exceptions() == 0) destroy(handle);
  }
};

template <typename Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;
using DeviceMemory = Owned<void*, cudaFree>;

DeviceMemory allocate(int64_t bytes);

// Pinned host memory of exactly the size asked for, whereas LibTorch rounds its own up to a power of two. It is
// registered with CUDA in pieces, because some drivers refuse one registration of hundreds of GiB.
class PinnedPages {
 public:
  static constexpr int64_t piece_bytes = int64_t{1} << 30;

  explicit PinnedPages(int64_t size);

  Bytes bytes() const { return pages_.bytes(); }
  // How many of the leading bytes of `part` one copy may take. CUDA refuses a copy that runs from one piece into the
  // next.
  size_t in_one_piece(ConstBytes part) const;

 private:
  Pages pages_;
  std::vector<Owned<void*, cudaHostUnregister>> registrations_;
};

Owned<cudaStream_t, cudaStreamDestroy> make_stream(bool urgent = false);  // `urgent` gives the highest priority

// A Device with the further calls that the NCCL collectives need.
class CudaDevice : public Device {
 public:
  virtual cudaStream_t native(Stream stream) const = 0;
  // While the host waits for the device, the device calls `poll` now and then, for as long as `poll` exists. `poll` may
  // throw.
  virtual void watch(std::weak_ptr<const std::function<void()>> poll) = 0;
};

// The GPU's kernels. They run on `stream`, which must also be LibTorch's current stream.
std::unique_ptr<Kernels> make_kernels(const DeviceSetup& setup, cudaStream_t stream);

// Makes LibTorch use the stream from this thread, and allocate from gpu::Scratch in place of its caching allocator.
void attach_libtorch(int index, cudaStream_t stream);
void detach_libtorch(int index);
// The most bytes of GPU memory that LibTorch has held at once outside gpu::Scratch.
int64_t libtorch_overflow_peak();

}  // namespace ballast::cuda
