#include "trainer/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace ballast {
namespace {

double real(int64_t count) { return static_cast<double>(count); }
int64_t whole_part(double number) { return static_cast<int64_t>(number); }

int64_t warmup_steps(const OptimizerConfig& optimizer, int64_t total) {
  if (optimizer.warmup_steps) return *optimizer.warmup_steps;
  const int64_t steps = optimizer.warmup_ratio ? whole_part(*optimizer.warmup_ratio * real(total))
                                               : std::min<int64_t>(whole_part(0.03 * real(total)), 100);
  return steps == 1 ? 2 : steps;  // as Axolotl does
}

}  // namespace

Schedule::Schedule(const Config& config, int64_t steps_per_epoch)
    : optimizer_(config.optimizer),
      loop_(config.loop),
      steps_per_epoch_(steps_per_epoch),
      total_steps_(loop_.max_steps.value_or(whole_part(std::ceil(loop_.num_epochs * real(steps_per_epoch))))),
      warmup_steps_(warmup_steps(optimizer_, total_steps_)) {
  if (loop_.logging == Interval{}) loop_.logging.steps = std::clamp(std::floor(0.005 * real(total_steps_)), 1.0, 10.0);
}

// Its scheduler starts from -1, and so is a step behind transformers'.
double Schedule::deepspeed_share(int64_t step) const {
  const double done = real(step - 2);
  const double warmup = real(std::max<int64_t>(2, warmup_steps_));
  if (done < 0) return 0;
  if (done < warmup)
    return optimizer_.warmup_type == OptimizerConfig::Warmup::deepspeed_log ? std::log(done + 1) / std::log(warmup)
                                                                            : done / warmup;
  if (optimizer_.schedule == OptimizerConfig::Schedule::constant_with_warmup) return 1;
  return (real(total_steps_) - done) / std::max(1.0, real(total_steps_) - warmup);
}

double Schedule::share_in_phases(int64_t done) const {
  using enum OptimizerConfig::Phases::Curve;
  const OptimizerConfig::Phases& it = *optimizer_.phases;
  const auto falling = [&](OptimizerConfig::Phases::Curve curve, double progress) {
    double fallen = (1 - std::cos(std::numbers::pi * progress)) / 2;
    if (curve == linear) fallen = progress;
    if (curve == root) fallen = std::sqrt(progress);
    return std::lerp(1.0, it.min_lr_ratio, fallen);
  };
  if (done < warmup_steps_) return falling(it.warmup, 1 - real(done) / real(warmup_steps_));
  const int64_t decayed =
      done - warmup_steps_ - it.stable_steps.value_or(total_steps_ - warmup_steps_ - it.decay_steps);
  if (decayed < 0) return 1;
  return decayed < it.decay_steps ? falling(it.decay, real(decayed) / real(it.decay_steps)) : it.min_lr_ratio;
}

double Schedule::learning_rate(int64_t step) const {
  using enum OptimizerConfig::Schedule;
  const double peak = *optimizer_.learning_rate;
  if (optimizer_.warmup_type) return std::lerp(optimizer_.warmup_min_lr.value_or(0), peak, deepspeed_share(step));
  const int64_t done = step - 1;
  if (optimizer_.schedule == constant) return peak;
  if (optimizer_.schedule == warmup_stable_decay) return peak * share_in_phases(done);
  if (done < warmup_steps_) return peak * real(done) / real(warmup_steps_);
  if (optimizer_.schedule == constant_with_warmup) return peak;
  const int64_t end = whole_part(real(total_steps_) * optimizer_.cosine_constant_lr_ratio.value_or(1));
  const double progress = std::min(1.0, real(done - warmup_steps_) / real(std::max<int64_t>(1, end - warmup_steps_)));
  if (optimizer_.schedule == linear) return peak * (1 - progress);
  return peak * std::lerp(optimizer_.cosine_min_lr_ratio, 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
}

int64_t Schedule::times_due(const Interval& interval, int64_t step) const {
  if (interval.never) return 0;
  if (const auto& steps = interval.steps)
    return step / whole_part(*steps < 1 ? std::ceil(*steps * real(total_steps_)) : *steps);
  return step * std::min(interval.per_epoch.value_or(1), steps_per_epoch_) / steps_per_epoch_;
}

bool Schedule::is_due(const Interval& interval, int64_t step) const {
  return !interval.never && (step == total_steps_ || times_due(interval, step) > times_due(interval, step - 1));
}

int64_t Schedule::logs_after(int64_t step) const {
  return times_due(loop_.logging, total_steps_) - times_due(loop_.logging, step);
}

int64_t Schedule::saves_after(int64_t step) const {
  return step >= total_steps_ ? 0 : times_due(loop_.saving, total_steps_ - 1) - times_due(loop_.saving, step) + 1;
}

}  // namespace ballast
