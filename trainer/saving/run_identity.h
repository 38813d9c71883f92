#pragma once

#include "checkpoint/manifest.h"
#include "trainer/inputs.h"

namespace ballast {

// Returns the RunInfo that a run's checkpoints record, with a new random id.
checkpoint::RunInfo describe_run(const Inputs& inputs);

}  // namespace ballast
