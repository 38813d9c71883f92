#pragma once

#include <string>
#include <vector>

#include "io/files.h"

namespace ballast::doctor {

// What decides whether NCCL can use this host's InfiniBand.
struct Fabric {
  // `root` is where /sys and /dev are.
  static Fabric of_this_host(const fs::path& root = "/");

  // What will keep a job that spans nodes from using it, each with its remedy.
  std::vector<std::string> warnings() const;

  bool has_infiniband = false;
  bool has_device_files = false;
  bool has_verbs_library = false;
  std::string disabled_by;          // a setting of NCCL's
  std::string locked_memory_limit;  // empty if there is none
};

}  // namespace ballast::doctor
