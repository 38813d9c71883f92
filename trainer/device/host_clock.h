#pragma once

#include <chrono>

#include "trainer/device/device.h"

namespace ballast {

// A device whose work runs on the host, and so is timed by the host's clock.
class HostClockDevice : public Device {
 public:
  Timestamp stamp(Stream stream) final {
    const auto time = std::make_shared<Clock::time_point>();
    submit(stream, {}, [time] { *time = Clock::now(); });
    return time;
  }

  double seconds_between(const Timestamp& start, const Timestamp& end) const final {
    const auto time_of = [](const Timestamp& time) { return *static_cast<const Clock::time_point*>(time.get()); };
    return std::chrono::duration<double>(time_of(end) - time_of(start)).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
};

}  // namespace ballast
