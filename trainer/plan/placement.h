// Decides which of a job's state stays on the device, and which is offloaded to host memory or a disk, wherever the
// config leaves that at auto. State moves one unit at a time. For weights and optimizer state, a unit is the embedding,
// a block, a group of experts or the head. For activations, it is a block.
#pragma once

#include <functional>

#include "trainer/plan/estimate.h"

namespace ballast {

// One of the three kinds of state that can be offloaded.
struct StateKind {
  int64_t units(const Job& job) const;  // how many units have state of this kind
  // Cuts the config's counts of offloaded units down to the units that the model has.
  Offload counted(const Job& job, Offload asked) const;
  // The reverse of `counted`: gives the counts as a config would, with Offload::all for a count of every unit.
  Offload spelt(const Job& job, Offload counts) const;

  std::string_view name;
  Offload Settings::* chosen;           // the plan's setting for this kind
  Auto<Offload> TuningConfig::* asked;  // the config's setting for this kind
};

inline constexpr std::array state_kinds{
    StateKind{"parameters", &Settings::offload_parameters, &TuningConfig::offload_parameters},
    StateKind{"optimizer", &Settings::offload_optimizer, &TuningConfig::offload_optimizer},
    StateKind{"activations", &Settings::offload_activations, &TuningConfig::offload_activations}};

class Placer {
 public:
  using Order = std::vector<const StateKind*>;  // the order in which the kinds leave the device, and then the host
  using Test = std::function<bool(double step_seconds)>;

  Placer(const Job& job, const StepModel& step_model);

  // The orders that are worth trying. There are none if the plan has no choice of places.
  const std::vector<Order>& orders() const { return orders_; }

  // The plan for exactly these settings, with its step's time estimated.
  Plan plan_of(const Settings& settings, const std::shared_ptr<const Division>& division) const;

  // Starts with all the kinds of state in `order` on the device, and offloads as few units as it must. If no placement
  // both fits and is `fast_enough`, it returns a plan that doesn't fit.
  Plan offload_until_fits(const Settings& settings, const std::shared_ptr<const Division>& division, const Order& order,
                          const Test& fast_enough) const;

  // Brings units back from the disk and from the host, for as long as the plan still fits and gets no slower.
  Plan filled(Plan plan) const;

 private:
  const Job& job_;
  const StepModel& step_model_;
  bool has_disk_;
  std::vector<Order> orders_;
};

}  // namespace ballast
