// The configs that Ballast itself writes into checkpoints and results.
#pragma once

#include "io/config/config.h"

namespace ballast {

// Reads such a config in silence, with any `overrides` as `--set` gives them. BALLAST_DEFAULTS plays no part, since the
// defaults that the run had are already in the file.
Config load_stored_config(const fs::path& file, Rules rules, const std::vector<std::string>& overrides = {});

// The config without the settings that belong to the machines that it ran on, so that it serves on any other.
Config without_machines(Config config);

}  // namespace ballast
