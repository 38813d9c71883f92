#include <algorithm>
#include <list>

#include "trainer/device/host_clock.h"
#include "trainer/device/pages.h"
#include "trainer/device/worker.h"
#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/reference.h"

namespace ballast {
namespace {

// The network stream has a thread, so that gathers and reductions overlap with arithmetic. The other streams are the
// calling thread itself, and their events have always passed.
class CpuDevice final : public HostClockDevice {
 public:
  explicit CpuDevice(const DeviceSetup& setup) : kernels_(tuned_, reference_kernels(), setup.distrusted) {}

  DeviceKind kind() const override { return DeviceKind::cpu; }

  Bytes allocate(Place place, int64_t bytes) override {
    if (place == Place::device) peak_bytes_ += bytes;
    return arenas_.emplace_back(bytes, std::byte{0}).bytes();
  }
  int64_t peak_bytes() const override { return peak_bytes_; }

  Kernels& kernels(Stream /*stream*/) override { return kernels_; }
  void copy(Stream stream, ConstBytes from, Bytes to) override {
    submit(stream, {}, [from, to = slice(to, 0, std::ssize(from))] { std::ranges::copy(from, to.begin()); });
  }
  void zero(Stream stream, Bytes bytes) override {
    submit(stream, {}, [bytes] { std::ranges::fill(as_span<char>(bytes), char{0}); });
  }
  void submit(Stream stream, std::vector<Access> /*accesses*/, std::function<void()> work) override {
    stream == Stream::network ? network_.push(std::move(work)) : work();
  }

  ConstBytes fetch(ConstBytes from, Bytes /*pinned*/) override { return from; }

  Event record(Stream stream) override {
    return stream == Stream::network ? std::make_shared<int64_t>(network_.pushed()) : nullptr;
  }

 private:
  void block(Stream stream, const Event& event, Caller caller) override {
    if (stream != Stream::network) block_caller(event, caller);
  }
  void block_caller(const Event& event, Caller /*caller*/) override {
    if (event) network_.wait_for(*static_cast<const int64_t*>(event.get()));
  }

  std::list<Pages> arenas_;
  int64_t peak_bytes_ = 0;
  CpuKernels tuned_;
  SubstitutedKernels kernels_;
  Worker network_;  // last, so that it stops before the memory goes
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(const DeviceSetup& setup) { return std::make_unique<CpuDevice>(setup); }

}  // namespace ballast
