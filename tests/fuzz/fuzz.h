#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "io/error.h"
#include "io/files.h"

// What the targets of scripts/fuzz.sh share.
namespace ballast::fuzz {

// Each target defines this. It may refuse the input with an InputError: any other exception is a finding.
void try_input(std::string_view input);

inline void require(bool condition) {
  if (!condition) std::abort();
}

// A file in memory that holds `contents` until the next call.
inline fs::path file_with(std::string_view contents) {
  static const fs::path path = fmt::format("/proc/self/fd/{}", memfd_create("input", 0));
  File::create(path).write(contents);
  return path;
}

}  // namespace ballast::fuzz
