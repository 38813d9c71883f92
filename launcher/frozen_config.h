#pragma once

#include "io/config/config.h"

namespace ballast {

// Returns a config that means the same from any folder and on any number of ranks. Its paths are absolute, and its
// global batch is fixed: that of the run being resumed, or else that for `ranks` ranks. Its `auto`s stay, so that each
// launch plans anew.
Config frozen_config(Config config, int ranks, bool fresh);

// Refuses a list that should have an entry for each rank, and hasn't.
void check_list_lengths(const Config& config, int ranks);

}  // namespace ballast
