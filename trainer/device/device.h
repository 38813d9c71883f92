#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <vector>

#include "trainer/kernels/adapters.h"
#include "trainer/plan/buffer_list.h"
#include "trainer/plan/hardware.h"

namespace ballast {

// Work on one stream runs in order, and work on two is ordered only by events. `host` is the CPU's own queue, which
// runs the offloaded optimizer and starts a disk's work. `updates` carries the host's new weights to the device, so
// that no other copy waits behind the optimizer.
enum class Stream { compute, upload, download, activations, network, host, updates };
constexpr size_t stream_count = 7;

// A point in a stream, meaningful to the device that recorded it. An empty one has passed.
using Event = std::shared_ptr<const void>;

// A time at which a stream passed a point.
using Timestamp = std::shared_ptr<const void>;

// A rank's memory and streams. Calls queue their work and return, except `synchronize`, which waits. One thread makes
// all the calls, except `fetch`.
class Device {
 public:
  using Caller = std::source_location;

  virtual ~Device() = default;

  virtual DeviceKind kind() const = 0;

  // Call it once for each place, except the disk. The memory lasts as long as the device, and its contents are
  // undefined.
  virtual Bytes allocate(Place place, int64_t bytes) = 0;
  virtual int64_t peak_bytes() const = 0;

  virtual Kernels& kernels(Stream stream) = 0;  // of `compute` or `host`
  virtual void copy(Stream stream, ConstBytes from, Bytes to) = 0;
  virtual void zero(Stream stream, Bytes bytes) = 0;
  // Runs a library's own work, which makes the given accesses, in the stream's order.
  virtual void submit(Stream stream, std::vector<Access> accesses, std::function<void()> work) = 0;

  virtual Event record(Stream stream) = 0;
  void wait(Stream stream, const Event& event, Caller caller = Caller::current()) { block(stream, event, caller); }
  // What is queued on `later` from now on waits for what is on `earlier` so far.
  void follow(Stream later, Stream earlier, Caller caller = Caller::current()) {
    block(later, record(earlier), caller);
  }
  void synchronize(const Event& event, Caller caller = Caller::current()) { block_caller(event, caller); }

  // Waits until the stream is idle. Call it before waiting for other ranks, which may themselves be waiting for this
  // rank's queued work.
  void drain(Stream stream) { synchronize(record(stream)); }

  virtual Timestamp stamp(Stream stream) = 0;  // of any but `host`
  // The caller must first have waited for work that was queued after both timestamps, on their streams.
  virtual double seconds_between(const Timestamp& start, const Timestamp& end) const = 0;

  // Gives device memory as the host can read it, by way of `pinned` if need be. One other thread may call it, for
  // memory that no stream is writing. It waits for no stream, and none waits for it.
  virtual ConstBytes fetch(ConstBytes from, Bytes pinned) = 0;

  // The calling thread is about to use pinned or host memory directly.
  virtual void note_direct_access(Access /*access*/) {}

  // How much of the device's memory the run has used, where the device can tell.
  virtual std::optional<int64_t> touched_bytes() const { return {}; }

 private:
  virtual void block(Stream stream, const Event& event, Caller caller) = 0;
  virtual void block_caller(const Event& event, Caller caller) = 0;
};

struct DeviceSetup {
  DeviceKind kind = DeviceKind::cpu;
  RankHardware hardware;
  int gpu = 0;  // among the visible ones
  bool tf32 = false;
  bool deterministic = false;
  bool reference_fallback = false;  // a kernel that fails its check may be distrusted
  int64_t free_at_start = 0;        // of a GPU, before the rank first used it
  int64_t cudnn_tokens = 0;         // samples of exactly this length take cuDNN's attention
  KernelNames distrusted;           // the kernels that the reference runs in place of
};

std::unique_ptr<Device> make_device(const DeviceSetup& setup);

std::unique_ptr<Device> make_cpu_device(const DeviceSetup& setup);
std::unique_ptr<Device> make_cuda_device(const DeviceSetup& setup);
std::unique_ptr<Device> make_simulated_device(const DeviceSetup& setup);

}  // namespace ballast
