// The folder on a node's own disk that `offload.folder` names, and the scratch files in it.
#pragma once

#include "io/config/config.h"

namespace ballast {

// With the variables that it names taken from this process's environment. Throws InputError if one is unset.
fs::path offload_folder(const Config& config);

// A descriptor for direct I/O, which the caller closes. The file has no name, so it goes with its process, however that
// ends. Throws InputError if the folder can't hold such a file.
int open_scratch_file(const fs::path& folder);

// What a job may put in the folder on this host. If the folder is of no use, that is 0 and `problem` says why.
struct OffloadRoom {
  int64_t bytes = 0;
  std::string problem;
};
OffloadRoom offload_room(const Config& config);

bool insists_on_disk(const Config& config);

// For such a problem, unless it is empty: throws InputError if the config insists on the disk, and else warns.
void report_useless_folder(const Config& config, const std::string& problem);

}  // namespace ballast
