#pragma once

#include <cstdint>

#include "io/config/config.h"

namespace ballast {

// What happens at each step, as a function of the step alone. Steps count from 1.
class Schedule {
 public:
  Schedule(const Config& config, int64_t steps_per_epoch);

  int64_t total_steps() const { return total_steps_; }
  double epoch(int64_t step) const { return static_cast<double>(step) / static_cast<double>(steps_per_epoch_); }
  double learning_rate(int64_t step) const;

  // All three are true at the last step. Logging and evaluation can be turned off, but the last step is always saved.
  bool logs(int64_t step) const { return is_due(loop_.logging, step); }
  bool evaluates(int64_t step) const { return is_due(loop_.evaluation, step); }
  bool saves(int64_t step) const { return step == total_steps_ || is_due(loop_.saving, step); }
  int64_t logs_after(int64_t step) const;
  int64_t saves_after(int64_t step) const;

 private:
  double deepspeed_share(int64_t step) const;                       // of the way from the lowest rate to the highest
  double share_in_phases(int64_t done) const;                       // of the highest rate
  int64_t times_due(const Interval& interval, int64_t step) const;  // up to that step
  bool is_due(const Interval& interval, int64_t step) const;

  OptimizerConfig optimizer_;
  LoopConfig loop_;
  int64_t steps_per_epoch_;
  int64_t total_steps_;
  int64_t warmup_steps_;
};

}  // namespace ballast
