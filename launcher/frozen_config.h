#pragma once

#include "io/config/config.h"

namespace ballast {

// The config as it will mean the same from any folder and on any number of ranks: with absolute paths, and with the
// global batch of the run that it resumes, or else that of `ranks`. Its `auto`s stay, so that each launch plans anew.
Config frozen_config(Config config, int ranks, bool fresh);

// Refuses a list that should have an entry for each rank, and hasn't.
void check_list_lengths(const Config& config, int ranks);

}  // namespace ballast
