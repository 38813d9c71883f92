#include <list>

#include "trainer/cuda/host_stream.h"
#include "trainer/device/gpus.h"
#include "trainer/device/queued_kernels.h"
#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/reference.h"

namespace ballast::cuda {
namespace {

// A point in one of CUDA's streams; or, without an event, the count of the host stream's tasks up to it.
struct Point {
  Owned<cudaEvent_t, cudaEventDestroy> event;
  int64_t host_tasks = 0;
};

const Point& point_of(const Event& event) { return *static_cast<const Point*>(event.get()); }

bool has_passed(cudaEvent_t event) {
  const cudaError_t status = cudaEventQuery(event);
  if (status == cudaErrorNotReady) return false;
  check(status);
  return true;
}

// For a kernel that is replaced by the reference, which runs on the host.
class FerryToHost final : public Ferry {
 public:
  explicit FerryToHost(cudaStream_t stream) : stream_(stream) {}

  Bytes carry_over(ConstBytes home) override {
    carry_back(home, copies_.emplace_back(home.size()));
    return copies_.back();
  }
  void carry_back(ConstBytes copy, Bytes home) override {
    check(cudaMemcpyAsync(home.data(), copy.data(), copy.size(), cudaMemcpyDefault, stream_));
    check(cudaStreamSynchronize(stream_));
  }
  void discard_copies() override { copies_.clear(); }

 private:
  cudaStream_t stream_;
  std::list<std::vector<std::byte>> copies_;
};

using Streams = std::array<Owned<cudaStream_t, cudaStreamDestroy>, stream_count - 1>;  // all but the host's

// A collective that waited behind compute would hold up every other rank, so the network goes first.
Streams make_streams() {
  Streams streams;
  for (size_t index = 0; index < streams.size(); ++index)
    streams[index] = make_stream(static_cast<Stream>(index) == Stream::network);
  return streams;
}

class GpuDevice final : public CudaDevice {
 public:
  explicit GpuDevice(const DeviceSetup& setup)
      : index_(setup.gpu),
        free_at_start_(open_gpu(index_)),
        tuned_(make_kernels(setup, native(Stream::compute))),
        device_kernels_(*tuned_, reference_, setup.distrusted) {
    attach_libtorch(index_, native(Stream::compute));
  }
  ~GpuDevice() override {
    host_.stop();
    if (std::uncaught_exceptions() == 0) cudaDeviceSynchronize();
    detach_libtorch(index_);
  }

  DeviceKind kind() const override { return DeviceKind::cuda; }

  Bytes allocate(Place place, int64_t bytes) override {
    if (place == Place::pinned) return pinned_.emplace(bytes).pages.bytes();
    if (place == Place::host) return pageable_.emplace(bytes, std::byte{0}).bytes();
    arena_ = cuda::allocate(bytes);
    return {static_cast<std::byte*>(arena_.get()), static_cast<size_t>(bytes)};
  }

  // Nothing is given back during a run, so what is taken now is the peak. The context came before the first reading.
  int64_t peak_bytes() const override { return cuda_context_bytes + free_at_start_ - open_gpu(index_); }

  Kernels& kernels(Stream stream) override {
    return stream == Stream::host ? static_cast<Kernels&>(host_kernels_) : device_kernels_;
  }

  void copy(Stream stream, ConstBytes from, Bytes to) override {
    to = slice(to, 0, std::ssize(from));
    if (!to.empty()) check(cudaMemcpyAsync(to.data(), from.data(), to.size(), cudaMemcpyDefault, native(stream)));
  }

  void zero(Stream stream, Bytes bytes) override {
    if (stream == Stream::host) {
      host_.push([bytes] { std::ranges::fill(as_span<char>(bytes), char{0}); });
    } else if (!bytes.empty()) {
      check(cudaMemsetAsync(bytes.data(), 0, bytes.size(), native(stream)));
    }
  }

  void submit(Stream stream, std::vector<Access> /*accesses*/, std::function<void()> work) override {
    stream == Stream::host ? host_.push(std::move(work)) : work();
  }

  ConstBytes fetch(ConstBytes from, Bytes pinned) override {
    pinned = slice(pinned, 0, std::ssize(from));
    check(cudaSetDevice(index_));  // a new thread starts on GPU 0
    check(cudaMemcpyAsync(pinned.data(), from.data(), from.size(), cudaMemcpyDeviceToHost, fetching_.get()));
    check(cudaStreamSynchronize(fetching_.get()));
    return pinned;
  }

  Event record(Stream stream) override {
    if (stream != Stream::host) return record_event(stream, cudaEventDisableTiming);
    return std::make_shared<Point>(Point{nullptr, host_.record()});
  }

  Timestamp stamp(Stream stream) override { return record_event(stream, cudaEventDefault); }
  double seconds_between(const Timestamp& start, const Timestamp& end) const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, point_of(start).event.get(), point_of(end).event.get()));
    return milliseconds / 1000.0;
  }

  cudaStream_t native(Stream stream) const override { return streams_.at(static_cast<size_t>(stream)).get(); }
  void watch(std::weak_ptr<const std::function<void()>> poll) override { watched_.push_back(std::move(poll)); }

 private:
  Event record_event(Stream stream, unsigned flags) const {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, flags));
    auto point = std::make_shared<Point>();
    point->event.reset(event);
    check(cudaEventRecord(event, native(stream)));
    return point;
  }

  void block(Stream stream, const Event& event, Caller /*caller*/) override {
    if (!event) return;
    const Point& point = point_of(event);
    if (stream == Stream::host) {
      if (point.event) host_.wait_for(point.event.get());
    } else if (point.event) {
      check(cudaStreamWaitEvent(native(stream), point.event.get(), cudaEventWaitDefault));
    } else {
      host_.make_wait(native(stream), point.host_tasks);
    }
  }

  // CUDA's own wait would never end if a peer or the host's thread had failed.
  void block_caller(const Event& event, Caller /*caller*/) override {
    if (!event) return;
    const Point& point = point_of(event);
    poll_until([&] {
      for (const auto& watched : watched_)
        if (const auto poll = watched.lock()) (*poll)();
      return host_.has_passed(point.host_tasks) && (!point.event || has_passed(point.event.get()));
    });
  }

  int index_;
  int64_t free_at_start_;
  Streams streams_ = make_streams();
  Owned<cudaStream_t, cudaStreamDestroy> fetching_ = make_stream();
  DeviceMemory arena_;
  std::optional<PinnedPages> pinned_;
  std::optional<Pages> pageable_;
  std::unique_ptr<Kernels> tuned_;
  FerryToHost ferry_{native(Stream::compute)};
  FerriedKernels reference_{reference_kernels(), ferry_};
  SubstitutedKernels device_kernels_;
  CpuKernels cpu_;
  QueuedKernels host_kernels_{*this, Stream::host, cpu_};
  std::vector<std::weak_ptr<const std::function<void()>>> watched_;
  HostStream host_;
};

}  // namespace
}  // namespace ballast::cuda

std::unique_ptr<ballast::Device> ballast::make_cuda_device(const DeviceSetup& setup) {
  return std::make_unique<cuda::GpuDevice>(setup);
}
