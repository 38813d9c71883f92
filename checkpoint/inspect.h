#pragma once

#include <string>

#include "io/files.h"

namespace ballast::checkpoint {

struct Inspection {
  bool whole = false;
  std::string text;  // this and `json` both end with a line break
  std::string json;
};

// Describes a checkpoint, or the newest one of a run's folder. Without `verify` it checks the manifest and the shards'
// sizes; with it, every byte. Damage is reported; a path that holds no checkpoint throws InputError.
Inspection inspect(const fs::path& path, bool verify);

}  // namespace ballast::checkpoint
