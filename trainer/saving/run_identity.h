#pragma once

#include "checkpoint/manifest.h"
#include "trainer/inputs.h"

namespace ballast {

// What a run is, as its checkpoints record it. With a new id.
checkpoint::RunInfo describe_run(const Inputs& inputs);

}  // namespace ballast
