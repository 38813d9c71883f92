#pragma once

#include "trainer/plan/hardware.h"

namespace ballast {

// The config's `cluster`, or else this machine, with the rates that `ballast doctor` has measured.
Hardware planned_hardware(const Config& config, std::optional<int> ranks);

}  // namespace ballast
