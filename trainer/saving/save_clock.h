#pragma once

#include <algorithm>
#include <cmath>

#include "io/config/config.h"

namespace ballast {

// Says when time, rather than the step, calls for a save. Times are seconds since training began.
class SaveClock {
 public:
  enum class Due { nothing, recovery, requested };

  explicit SaveClock(const LoopConfig& loop) : asked_(loop.save_seconds), shortest_(loop.recovery_save_seconds) {}

  Due due(double now) const {
    const double since = now - began_;
    if (failures_ > 0) {
      const double pause = std::ldexp(shortest_ > 0 ? shortest_ : LoopConfig().recovery_save_seconds, failures_ - 1);
      if (since < writing_ + pause) return Due::nothing;
      return owes_requested_ ? Due::requested : Due::recovery;
    }
    if (asked_ && now - requested_began_ >= *asked_) return Due::requested;
    return shortest_ > 0 && since >= std::max(shortest_, writing_ / writing_share) ? Due::recovery : Due::nothing;
  }

  void began(double now, bool requested) {
    began_ = now;
    if (requested) requested_began_ = now;
    owes_requested_ |= requested;
  }

  void ended(double writing_seconds, bool saved) {
    writing_ = writing_seconds;
    failures_ = saved ? 0 : failures_ + 1;
    owes_requested_ &= !saved;
  }

  int failures() const { return failures_; }  // in a row
  bool owes_requested() const { return owes_requested_; }

 private:
  static constexpr double writing_share = 0.02;

  std::optional<double> asked_;
  double shortest_;
  double began_ = 0;
  double requested_began_ = 0;
  double writing_ = 0;
  int failures_ = 0;
  bool owes_requested_ = false;
};

}  // namespace ballast
