// LibTorch runs only attention on a GPU, inside memory that the plan has reserved.
#include <ATen/Context.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <map>
#include <mutex>

#include "io/log.h"
#include "io/progress.h"
#include "trainer/cuda/runtime.h"
#include "trainer/kernels/gpu/scratch.h"

namespace ballast::cuda {
namespace {

// Another release of LibTorch may take more than the plan allows. That is slow, but no reason to lose a run.
class Overflow {
 public:
  void* allocate(size_t bytes) {
    DeviceMemory memory = cuda::allocate(static_cast<int64_t>(bytes));
    std::call_once(warned_, [&] {
      log::warning("Attention took {} beyond its planned scratch memory, which slows each step. Please report this.",
                   format_bytes(static_cast<int64_t>(bytes)));
    });
    void* start = memory.get();
    blocks_.emplace(start, std::move(memory));
    return start;
  }
  void release(void* start) { blocks_.erase(start); }  // cudaFree waits for the kernels that use it

 private:
  std::once_flag warned_;
  std::map<void*, DeviceMemory> blocks_;
};

void replace_allocator() {
  namespace pluggable = torch::cuda::CUDAPluggableAllocator;
  const auto overflow = std::make_shared<Overflow>();
  pluggable::changeCurrentAllocator(pluggable::createCustomAllocator(
      [overflow](size_t bytes, int, cudaStream_t) -> void* {
        if (bytes == 0) return nullptr;
        void* planned = gpu::Scratch::take(bytes);
        return planned != nullptr ? planned : overflow->allocate(bytes);
      },
      [overflow](void* start, size_t, int, cudaStream_t) { overflow->release(start); }));
}

}  // namespace

void attach_libtorch(int index, cudaStream_t stream) {
  static std::once_flag replaced;
  std::call_once(replaced, replace_allocator);  // which LibTorch allows only before it first uses CUDA
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromExternal(stream, static_cast<c10::DeviceIndex>(index)));
}

void detach_libtorch(int index) {
  c10::cuda::setCurrentCUDAStream(c10::cuda::getDefaultCUDAStream(static_cast<c10::DeviceIndex>(index)));
}

}  // namespace ballast::cuda
