// Chooses, unit by unit, where the state lies whose place the config leaves at auto.
#pragma once

#include <functional>

#include "trainer/plan/estimate.h"

namespace ballast {

// One of the three kinds of state that can be offloaded.
struct StateKind {
  int64_t units(const Job& job) const;  // that have such state
  // The config's counts, cut down to the model's; and the reverse.
  Offload counted(const Job& job, Offload asked) const;
  Offload spelt(const Job& job, Offload counts) const;

  std::string_view name;
  Offload Settings::* chosen;
  Auto<Offload> TuningConfig::* asked;
};

inline constexpr std::array state_kinds{
    StateKind{"parameters", &Settings::offload_parameters, &TuningConfig::offload_parameters},
    StateKind{"optimizer", &Settings::offload_optimizer, &TuningConfig::offload_optimizer},
    StateKind{"activations", &Settings::offload_activations, &TuningConfig::offload_activations}};

class Placer {
 public:
  using Order = std::vector<const StateKind*>;  // in which the kinds leave the device, and then the host
  using Test = std::function<bool(double step_seconds)>;

  Placer(const Job& job, const StepModel& step_model);

  // Those worth trying. There are none if the plan has no choice of places.
  const std::vector<Order>& orders() const { return orders_; }

  Plan plan_of(const Settings& settings, const std::shared_ptr<const Division>& division) const;

  // Starting with all of the order's state on the device, it offloads as few units as it must. If nothing fits that is
  // `fast_enough`, it returns a plan that doesn't fit.
  Plan offload_until_fits(const Settings& settings, const std::shared_ptr<const Division>& division, const Order& order,
                          const Test& fast_enough) const;

  // Brings units back from the disk and from the host for as long as they fit.
  Plan filled(Plan plan) const;

 private:
  const Job& job_;
  const StepModel& step_model_;
  bool has_disk_;
  std::vector<Order> orders_;
};

}  // namespace ballast
