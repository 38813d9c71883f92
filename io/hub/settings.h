#pragma once

#include <optional>
#include <string>

#include "io/files.h"

namespace ballast::hub {

// What the environment says about the hub, under the names and with the defaults of huggingface_hub.
struct Settings {
  static Settings from_environment();

  fs::path cache;
  std::string endpoint;  // without a trailing slash
  bool offline;
  std::optional<double> metadata_seconds;
  double stall_seconds;
};

// Returns the user's token for the hub, or "". It is kept out of Settings, so that only the code that sends it holds
// it.
std::string read_token();

}  // namespace ballast::hub
