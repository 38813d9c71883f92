// An accelerator that computes on the CPU, and is stricter than a real one. Its memory is capped, starts as NaN and
// can't be touched from the host. All work runs as late as events allow, and every access is checked for races.
#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "io/error.h"
#include "io/progress.h"
#include "trainer/device/host_clock.h"
#include "trainer/device/pages.h"
#include "trainer/device/queued_kernels.h"
#include "trainer/device/race_checker.h"
#include "trainer/device/simulated_kernels.h"
#include "trainer/kernels/reference.h"

namespace ballast {
namespace {

constexpr std::byte not_a_number{0xFF};  // in every number type

// The streams, and then the calling thread.
constexpr size_t caller_timeline = stream_count;
const std::vector<std::string> timeline_names{"the compute stream",      "the upload stream",  "the download stream",
                                              "the activations' stream", "the network stream", "the host's stream",
                                              "the updates' stream",     "the main thread"};

// The tests show that every wait is needed, by naming each in turn as FILE:LINE.
bool is_skipped(Device::Caller caller) {
  static const char* const skipped = std::getenv("BALLAST_SIMULATED_SKIP_WAIT");
  return skipped != nullptr && fmt::format("{}:{}", caller.file_name(), caller.line()).ends_with(skipped);
}

// They show that a broken kernel is replaced by naming one, which then does nothing.
KernelNames broken_kernels() {
  const char* name = std::getenv("BALLAST_SIMULATED_BREAK_KERNEL");
  return name == nullptr ? KernelNames() : KernelNames{name};
}

class SimulatedDevice final : public HostClockDevice {
 public:
  explicit SimulatedDevice(const DeviceSetup& setup)
      : capacity_(setup.hardware.device_capacity),
        tuned_(setup),
        checked_(faulty_, reference_kernels(), setup.distrusted) {}

  DeviceKind kind() const override { return DeviceKind::simulated; }

  Bytes allocate(Place place, int64_t bytes) override {
    if (place == Place::device && bytes > capacity_)
      throw Failure("The simulated device is out of memory: {} wanted, of {}.", format_bytes(bytes),
                    format_bytes(capacity_));
    const Pages& pages = arenas_[static_cast<size_t>(place)].emplace(bytes, not_a_number);
    pages.set_accessible(place != Place::device);
    return pages.bytes();
  }
  int64_t peak_bytes() const override { return std::ssize(arena(Place::device)); }
  std::optional<int64_t> touched_bytes() const override { return races_.touched_bytes(arena(Place::device)); }

  Kernels& kernels(Stream stream) override { return stream == Stream::host ? host_kernels_ : device_kernels_; }

  void copy(Stream stream, ConstBytes from, Bytes to) override {
    to = slice(to, 0, std::ssize(from));
    require(is_in(Place::device, from) || is_in(Place::device, to), "a copy that doesn't involve the device");
    for (const ConstBytes side : {from, ConstBytes(to)})
      require(is_in(Place::device, side) || is_in(Place::pinned, side), "a copy with host memory that isn't pinned");
    queue(stream, {{from, false}, {to, true}}, [from, to] { std::ranges::copy(from, to.begin()); });
  }

  void zero(Stream stream, Bytes bytes) override {
    submit(stream, {{bytes, true}}, [bytes] { std::ranges::fill(as_span<char>(bytes), char{0}); });
  }

  void submit(Stream stream, std::vector<Access> accesses, std::function<void()> work) override {
    for (const Access& access : accesses) {
      if (stream == Stream::host) {
        require(access.bytes.empty() || !is_in(Place::device, access.bytes), "host work on the device's memory");
      } else {
        require(is_in(Place::device, access.bytes), "work on memory that isn't the device's");
      }
    }
    queue(stream, accesses, std::move(work));
  }

  Event record(Stream stream) override { return std::make_shared<VectorClock>(clocks_[static_cast<size_t>(stream)]); }

  ConstBytes fetch(ConstBytes from, Bytes pinned) override {
    pinned = slice(pinned, 0, std::ssize(from));
    require(is_in(Place::device, from) && is_in(Place::pinned, pinned), "a fetch that isn't into pinned memory");
    with_memory_open([&] { std::ranges::copy(from, pinned.begin()); });
    return pinned;
  }

  void note_direct_access(Access access) override {
    ++clocks_[caller_timeline][caller_timeline];
    races_.check(access, caller_timeline, clocks_[caller_timeline]);
  }

 private:
  struct Task {
    VectorClock clock;
    std::function<void()> work;
  };

  void block(Stream stream, const Event& event, Caller caller) override {
    if (event && !is_skipped(caller))
      advance(clocks_[static_cast<size_t>(stream)], *static_cast<const VectorClock*>(event.get()));
  }

  void block_caller(const Event& event, Caller caller) override {
    if (!event || is_skipped(caller)) return;
    advance(clocks_[caller_timeline], *static_cast<const VectorClock*>(event.get()));
    with_memory_open([&] { run_up_to(clocks_[caller_timeline]); });
  }

  void with_memory_open(const std::function<void()>& work) {
    const std::scoped_lock lock(opening_);
    arenas_[static_cast<size_t>(Place::device)]->set_accessible(true);
    work();
    arenas_[static_cast<size_t>(Place::device)]->set_accessible(false);
  }

  void queue(Stream stream, const std::vector<Access>& accesses, std::function<void()> work) {
    const auto timeline = static_cast<size_t>(stream);
    VectorClock& clock = clocks_[timeline];
    advance(clock, clocks_[caller_timeline]);
    ++clock[timeline];
    for (const Access& access : accesses) races_.check(access, timeline, clock);
    queues_[timeline].push_back({clock, std::move(work)});
  }

  // Runs the tasks that `clock` covers, each after those that its own clock covers.
  void run_up_to(const VectorClock& clock) {
    for (size_t timeline = 0; timeline < stream_count; ++timeline) {
      std::deque<Task>& tasks = queues_[timeline];
      while (!tasks.empty() && tasks.front().clock[timeline] <= clock[timeline]) {
        const Task task = std::move(tasks.front());
        tasks.pop_front();
        run_up_to(task.clock);
        task.work();
      }
    }
  }

  Bytes arena(Place place) const {
    const std::optional<Pages>& pages = arenas_[static_cast<size_t>(place)];
    return pages ? pages->bytes() : Bytes();
  }
  bool is_in(Place place, ConstBytes bytes) const { return bytes.empty() || lies_within(bytes, arena(place)); }

  static void require(bool allowed, std::string_view what) {
    if (!allowed) throw Failure("The simulated device was asked for {}, which is a bug in Ballast.", what);
  }

  int64_t capacity_;
  std::array<std::optional<Pages>, memory_places.size()> arenas_;
  std::array<VectorClock, stream_count + 1> clocks_{};
  std::array<std::deque<Task>, stream_count> queues_;
  std::mutex opening_;
  RaceChecker races_{"the simulated device", timeline_names};
  SimulatedKernels tuned_;
  NotedKernels idle_;
  SubstitutedKernels faulty_{tuned_, idle_, broken_kernels()};
  SubstitutedKernels checked_;
  QueuedKernels device_kernels_{*this, Stream::compute, checked_};
  QueuedKernels host_kernels_{*this, Stream::host, tuned_};
};

}  // namespace

std::unique_ptr<Device> make_simulated_device(const DeviceSetup& setup) {
  return std::make_unique<SimulatedDevice>(setup);
}

}  // namespace ballast
