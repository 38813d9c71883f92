#include "trainer/plan/placement.h"

#include <algorithm>
#include <ranges>

namespace ballast {
namespace {

constexpr const StateKind& parameters = state_kinds[0];
constexpr const StateKind& optimizer = state_kinds[1];
constexpr const StateKind& activations = state_kinds[2];

// The first number from 0 to `end` that fails the test, if all after it fail too; or else `end`.
int64_t first_failing(int64_t end, const std::function<bool(int64_t)>& passes) {
  const auto numbers = std::views::iota(int64_t{0}, end);
  return static_cast<int64_t>(std::ranges::partition_point(numbers, passes) - numbers.begin());
}

// Placements in a row, each of which has one more unit further away than the one before.
class Ladder {
 public:
  Ladder(const Job& job, const Settings& start, const Placer::Order& order, bool to_disk)
      : start_(start), order_(order), to_disk_(to_disk) {
    // Only where the device's memory is the host's does a unit go straight from the device to the disk.
    const bool from_host = to_disk && job.hardware.kind == DeviceKind::cuda;
    for (const StateKind* kind : order)
      top_ += lengths_.emplace_back(from_host ? (start.*kind->chosen).host : kind->units(job));
  }

  int64_t top() const { return top_; }

  Settings at(int64_t rung) const {
    Settings settings = start_;
    for (size_t index = 0; index < order_.size(); rung -= lengths_[index++]) {
      const int64_t moved = std::clamp<int64_t>(rung, 0, lengths_[index]);
      Offload& it = settings.*order_[index]->chosen;
      it = to_disk_ ? Offload{std::max<int64_t>(0, it.host - moved), moved} : Offload{.host = moved};
    }
    return settings;
  }

 private:
  Settings start_;
  const Placer::Order& order_;
  bool to_disk_;
  std::vector<int64_t> lengths_;
  int64_t top_ = 0;
};

}  // namespace

int64_t StateKind::units(const Job& job) const {
  return chosen == &Settings::offload_activations ? job.model.layers() : std::ssize(job.parameters.units);
}

Offload StateKind::counted(const Job& job, Offload asked_for) const {
  const int64_t disk = std::min(asked_for.disk, units(job));
  return {std::min(asked_for.host, units(job) - disk), disk};
}

Offload StateKind::spelt(const Job& job, Offload counts) const {
  if (counts.disk == units(job)) return {.disk = Offload::all};
  return counts.host == units(job) ? Offload{.host = Offload::all} : counts;
}

Placer::Placer(const Job& job, const StepModel& step_model)
    : job_(job),
      step_model_(step_model),
      has_disk_(std::ranges::min(job.hardware.ranks, {}, &RankHardware::disk_capacity).disk_capacity > 0) {
  if (job.hardware.kind == DeviceKind::cpu && !has_disk_) return;
  for (Order order : {Order{&activations, &parameters, &optimizer}, Order{&parameters, &activations, &optimizer},
                      Order{&optimizer, &parameters, &activations}}) {
    std::erase_if(order, [&](const StateKind* kind) { return (job.config.tuning.*kind->asked).has_value(); });
    if (!order.empty() && std::ranges::count(orders_, order) == 0) orders_.push_back(std::move(order));
  }
}

Plan Placer::plan_of(const Settings& settings, const std::shared_ptr<const Division>& division) const {
  Plan plan(job_, settings, division);
  plan.step_seconds = step_model_.seconds(settings, *division);
  return plan;
}

Plan Placer::offload_until_fits(const Settings& settings, const std::shared_ptr<const Division>& division,
                                const Order& order, const Test& fast_enough) const {
  // The lowest rung that is enough; or else the highest that is fast enough. Most calls end after one plan.
  const auto climb = [&](const Ladder& ladder, const std::function<bool(const Plan&)>& is_enough) {
    const int64_t too_slow = first_failing(
        ladder.top() + 1, [&](int64_t rung) { return fast_enough(step_model_.seconds(ladder.at(rung), *division)); });
    const int64_t highest = std::max<int64_t>(0, too_slow - 1);
    Plan found = plan_of(ladder.at(highest), division);
    if (!is_enough(found)) return found;
    first_failing(highest, [&](int64_t rung) {
      Plan plan = plan_of(ladder.at(rung), division);
      if (!is_enough(plan)) return true;
      found = std::move(plan);
      return false;
    });
    return found;
  };
  const bool on_cpu = job_.hardware.kind == DeviceKind::cpu;
  Plan plan =
      on_cpu ? plan_of(settings, division)
             : climb(Ladder(job_, settings, order, false), [](const Plan& it) { return it.device_shortfall == 0; });
  if (plan.fits() || !has_disk_ || (!on_cpu && plan.device_shortfall > 0)) return plan;

  // A job that has a disk to spare needn't take the host's last byte, which the system and a save's files also want.
  const Ladder to_disk(job_, plan.settings, order, true);
  const auto fits_in_memory = [](const Plan& it) { return it.device_shortfall + it.host_shortfall == 0; };
  plan = climb(to_disk, [&](const Plan& it) { return fits_in_memory(it) && !it.crowds_host; });
  return plan.disk_shortfall > 0 ? climb(to_disk, fits_in_memory) : plan;
}

Plan Placer::filled(Plan plan) const {
  if (orders_.empty()) return plan;
  const auto bring_back = [&](const StateKind& kind, int64_t most, const auto& moved) {
    const Settings start = plan.settings;
    const auto take = [&](int64_t units) {
      Settings settings = start;
      settings.*kind.chosen = moved(start.*kind.chosen, units);
      Plan nearer = plan_of(settings, plan.division);
      const bool crowds = nearer.crowds_host && (settings.*kind.chosen).disk < (start.*kind.chosen).disk;
      if (!nearer.fits() || crowds || nearer.step_seconds > plan.step_seconds) return false;
      plan = std::move(nearer);
      return true;
    };
    // With the last unit back, the buffers that it passed through go too, so all may fit where most don't.
    if (most > 0 && !take(most)) first_failing(most - 1, [&](int64_t fewer) { return take(fewer + 1); });
  };
  for (const StateKind* kind : {&optimizer, &parameters, &activations}) {
    if (job_.config.tuning.*kind->asked) continue;
    bring_back(*kind, (plan.settings.*kind->chosen).units(), [](Offload it, int64_t units) {
      const int64_t from_disk = std::max<int64_t>(0, units - it.host);
      return Offload{it.host - units + from_disk, it.disk - from_disk};
    });
    if (job_.hardware.kind == DeviceKind::cpu) continue;
    bring_back(*kind, (plan.settings.*kind->chosen).disk,
               [](Offload it, int64_t units) { return Offload{it.host + units, it.disk - units}; });
  }
  return plan;
}

}  // namespace ballast
