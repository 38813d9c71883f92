#pragma once

#include "io/files.h"

namespace ballast {

// The file that makes a folder a sweep's. It has the name of one run's folder on each line.
inline fs::path sweep_list_in(const fs::path& folder) { return folder / ".ballast-sweep"; }

inline bool is_sweep(const fs::path& folder) {
  std::error_code absent;
  return fs::exists(sweep_list_in(folder), absent);
}

}  // namespace ballast
