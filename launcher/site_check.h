#pragma once

#include "io/process.h"

namespace ballast {

// The first part of `ballast doctor`. `words` are that command's arguments. In a Slurm job's script or shell, it starts
// probes and ranks as a run would, and prints what it finds and what the config should hold. It throws if no run could
// start. Elsewhere it does nothing.
void check_site_at_hand(const Words& words);

}  // namespace ballast
