#pragma once

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <string>

namespace ballast {

inline std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name[0] != '\0' ? name.data() : "unknown";
}

// Returns an environment variable, or "" if it is unset.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace ballast
