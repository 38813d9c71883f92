#pragma once

#include <cuda.h>

#include <atomic>

#include "io/error.h"
#include "trainer/cuda/runtime.h"
#include "trainer/device/polling.h"
#include "trainer/device/worker.h"

namespace ballast::cuda {

// A number in pinned memory, which the host and the GPU's streams can each set and wait for. It may wrap.
class SharedCounter {
 public:
  SharedCounter() {
    void* address = nullptr;
    check(cudaHostGetDevicePointer(&address, memory_.pages.bytes().data(), 0));
    on_device_ = reinterpret_cast<CUdeviceptr>(address);
  }

  void set(int64_t count) const { on_host().store(static_cast<uint32_t>(count)); }
  bool has_reached(int64_t count) const {
    return static_cast<int32_t>(on_host().load() - static_cast<uint32_t>(count)) >= 0;
  }

  void set_from(cudaStream_t stream, int64_t count) const {
    require(write_(stream, on_device_, static_cast<uint32_t>(count), CU_STREAM_WRITE_VALUE_DEFAULT));
  }
  void make_wait(cudaStream_t stream, int64_t count) const {
    require(wait_(stream, on_device_, static_cast<uint32_t>(count), CU_STREAM_WAIT_VALUE_GEQ));
  }

 private:
  // Found at run time, so that the program starts where there is no driver.
  template <typename Function>
  static Function* from_driver(const char* name) {
    void* function = nullptr;
    cudaDriverEntryPointQueryResult found{};
    check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found));
    if (found != cudaDriverEntryPointSuccess) throw Failure("The NVIDIA driver has no {}. Update it.", name);
    return reinterpret_cast<Function*>(function);
  }

  static void require(CUresult status) {
    if (status != CUDA_SUCCESS)
      throw Failure("CUDA can't keep step with the host: driver error {}.", static_cast<int>(status));
  }

  std::atomic_ref<uint32_t> on_host() const { return std::atomic_ref(as_span<uint32_t>(memory_.pages.bytes())[0]); }

  PinnedPages memory_{4096};
  CUdeviceptr on_device_ = 0;
  decltype(&cuStreamWaitValue32) wait_ = from_driver<decltype(cuStreamWaitValue32)>("cuStreamWaitValue32");
  decltype(&cuStreamWriteValue32) write_ = from_driver<decltype(cuStreamWriteValue32)>("cuStreamWriteValue32");
};

// The thread that runs the offloaded optimizer, ordered with CUDA's streams without stopping the caller. It never calls
// CUDA: the caller may hold CUDA's lock to load a kernel, which waits for the GPU, which may be waiting for this
// thread.
class HostStream {
 public:
  void push(std::function<void()> work) {
    worker_.push([this, work = std::move(work)] {
      try {
        work();
      } catch (...) {
        release_streams();  // the caller's next wait throws the error
        throw;
      }
    });
  }

  // Returns the point after the work so far.
  int64_t record() {
    worker_.push([this, point = worker_.pushed() + 1] { host_progress_.set(last_passed_ = point); });
    return worker_.pushed();
  }
  bool has_passed(int64_t point) { return worker_.has_done(point); }

  void wait_for(cudaEvent_t event) {
    check(cudaStreamWaitEvent(signals_.get(), event, cudaEventWaitDefault));
    gpu_progress_.set_from(signals_.get(), ++signal_count_);
    worker_.push([this, count = signal_count_] {
      poll_until([&] { return gpu_progress_.has_reached(count) || worker_.stopping(); });
    });
  }

  void make_wait(cudaStream_t stream, int64_t point) {
    if (!has_passed(point)) host_progress_.make_wait(stream, point);
  }

  void stop() {
    worker_.stop();
    release_streams();
  }

 private:
  void release_streams() const { host_progress_.set(last_passed_ + (int64_t{1} << 30)); }

  SharedCounter host_progress_, gpu_progress_;
  Owned<cudaStream_t, cudaStreamDestroy> signals_ = make_stream();
  int64_t signal_count_ = 0;
  int64_t last_passed_ = 0;  // the thread's own, until it has stopped
  Worker worker_;
};

}  // namespace ballast::cuda
