#pragma once

#include <algorithm>
#include <cmath>

#include "launcher/supervisor/monitor.h"

namespace ballast {

// Which failures are worth another launch, and how soon.
class RestartPolicy {
 public:
  enum class Remedy { restart, restart_without_host, none };

  // `step` is where the launch had got to. `can_spare_host` is whether the job could go on without the one to blame.
  Remedy judge(const Verdict& failure, bool has_trained, int64_t step, bool can_spare_host) {
    if (failure.status != ExitStatus::failed) return Remedy::none;
    // An error that all ranks share during training is a loss that isn't finite, or a save that has failed many times.
    // A restart mends neither.
    if (failure.kind == Verdict::Kind::finished && has_trained) return Remedy::none;
    const bool has_advanced = step > last_step_ + 1;  // a heartbeat lags
    const bool is_repeat = failure.kind != Verdict::Kind::interference && failure.cause == last_cause_ && !has_advanced;
    was_worthwhile_ = has_trained && has_advanced;
    last_cause_ = failure.cause;
    last_step_ = step;
    if (has_advanced) has_spared_host_ = false;
    // A failure that repeats is the fault of the host or of the job. A launch without the host tells which.
    if (has_spared_host_ && failure.kind != Verdict::Kind::interference) return Remedy::none;
    if (!is_repeat) return Remedy::restart;
    has_spared_host_ = can_spare_host && failure.kind != Verdict::Kind::out_of_memory;
    return has_spared_host_ ? Remedy::restart_without_host : Remedy::none;
  }

  // Returns the pause before the next launch, which doubles with each failure in a row. The first failure has none. The
  // count starts again after a launch that lived 10 minutes, or 20 seconds if it trained further than the one before.
  double seconds_to_back_off(double seconds_lived) {
    if (seconds_lived > (was_worthwhile_ ? 20 : 600)) failures_in_a_row_ = 0;
    return ++failures_in_a_row_ == 1 ? 0 : std::min(60.0, std::exp2(failures_in_a_row_ - 2));
  }

 private:
  std::string last_cause_;
  int64_t last_step_ = 0;
  bool has_spared_host_ = false;
  bool was_worthwhile_ = false;  // the last launch got further than the one before
  int failures_in_a_row_ = 0;
};

}  // namespace ballast
