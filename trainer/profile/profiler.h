#pragma once

#include "trainer/comm/world.h"
#include "trainer/profile/recorded_device.h"

namespace ballast::profile {

struct RecordedStep {
  int64_t step;
  double began;  // in seconds since the first one did
  double seconds = 0;
  double model_flops = 0;
  std::vector<Span> spans;
};

// `train --profile`: records a launch's first steps, and writes profile.json and trace.json. Its calls are collective.
class Profiler {
 public:
  Profiler(const World& world, Device& device, fs::path folder)
      : world_(world), device_(make_recorded_device(device)), folder_(std::move(folder)) {}

  RecordedDevice& device() const { return *device_; }

  void begin_step(int64_t step);
  void end_step(double model_flops);
  // Reports the steps so far, unless it has already.
  void finish();

 private:
  const World& world_;
  std::unique_ptr<RecordedDevice> device_;
  fs::path folder_;
  std::vector<RecordedStep> steps_;
  std::chrono::steady_clock::time_point first_began_;
  bool is_finished_ = false;
};

}  // namespace ballast::profile
