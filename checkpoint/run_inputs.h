#pragma once

#include <vector>

#include "io/data/prepared.h"

// A run must never move, replace or delete what it reads, even where that lies in its own output_dir.
namespace ballast::checkpoint {

// Throws InputError if this launch would move, replace or delete one of its inputs. Returns the checkpoints in
// output_dir that hold an input, which must not be pruned. Without `data_files` it goes by the paths in the config.
// Changes nothing.
std::vector<fs::path> check_inputs_are_safe(const Config& config, bool fresh, const FileChecksums& data_files = {});

}  // namespace ballast::checkpoint
