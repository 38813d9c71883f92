#pragma once

#include "trainer/comm/world.h"

namespace ballast::doctor {

// `ballast doctor`. Collective. The first rank prints the report, and records the rates for the plan's estimate.
ExitStatus examine(const World& world, const Config& config);

// Collective. For a job on GPUs that spans nodes, and so depends on the network.
void warn_of_slow_network(const World& world, const Hardware& hardware);

}  // namespace ballast::doctor
