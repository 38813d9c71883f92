#pragma once

#include <array>
#include <chrono>
#include <string_view>
#include <vector>

#include "trainer/device/device.h"

namespace ballast::profile {

enum class Work { matmul, attention, element_wise, optimizer, copy, gather, reduction };

// One call to a device or a communicator.
struct Operation {
  std::string_view name;
  Work work;
  bool is_wait = false;            // the stream only waits, for `work` on another stream
  int64_t bytes = 0;               // of all its operands
  std::array<int64_t, 3> shape{};  // a product's rows, columns and depth
};

struct Span {
  Operation operation;
  Stream stream;
  double start;  // in seconds since the recording began
  double end;
};

// Times operations by the device's own clock, so that none of them has to be waited for.
class Recorder {
 public:
  explicit Recorder(Device& device) : device_(device) {}

  // These two wait until the device is idle.
  void start();
  std::vector<Span> finish();

  double seconds() const { return std::chrono::duration<double>(Clock::now() - host_origin_).count(); }

  // On a CPU, all streams but the network's are one thread.
  Stream lane_of(Stream stream) const {
    return device_.kind() == DeviceKind::cpu && stream != Stream::network ? Stream::compute : stream;
  }

  void time(Stream stream, const Operation& operation, const auto& issue) {
    if (!origin_) return issue();
    const Timestamp before = stamp(stream);
    issue();
    pending_.push_back({operation, lane_of(stream), before, stamp(stream)});
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Pending {
    Operation operation;
    Stream stream;
    Timestamp start, end;
  };

  Timestamp stamp(Stream stream);
  double seconds_at(Stream stream, const Timestamp& time) const;
  void drain();

  Device& device_;
  Timestamp origin_;  // empty unless it is recording
  Clock::time_point host_origin_;
  std::vector<Pending> pending_;
};

}  // namespace ballast::profile
