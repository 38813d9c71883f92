// The folder on a node's own disk that `offload.folder` names, and the scratch files in it.
#pragma once

#include "io/config/config.h"

namespace ballast {

// Returns `offload.folder` with each $NAME or ${NAME} replaced from this process's environment. Throws InputError if
// such a variable is unset.
fs::path offload_folder(const Config& config);

// Creates a file for direct I/O, and returns its descriptor, which the caller closes. The file has no name, so it
// vanishes with the process, however the process ends. Throws InputError if the folder can't hold such a file.
int open_scratch_file(const fs::path& folder);

// How much a job may put in the folder on this host. If the folder can't be used, `bytes` is 0 and `problem` says why.
struct OffloadRoom {
  int64_t bytes = 0;
  std::string problem;
};
OffloadRoom offload_room(const Config& config);

// Whether the config itself puts some state on the disk, and doesn't leave that choice to the plan.
bool insists_on_disk(const Config& config);

// Reports an OffloadRoom's `problem`, unless it is empty: as an InputError if the config insists on the disk, and
// otherwise as a warning.
void report_useless_folder(const Config& config, const std::string& problem);

}  // namespace ballast
