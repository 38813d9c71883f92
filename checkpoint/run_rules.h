#pragma once

#include <functional>

#include "io/config/config.h"

// A resumed run reads its config under the rules (io/rules.h) that it began with. These functions find those rules.
namespace ballast::checkpoint {

// Returns the rules of the run that this config resumes, or else the current ones. It refuses nothing: whoever reads
// the config or the checkpoints next reports what is wrong. `is_fresh` is given the config's output_dir, and says
// whether the run there starts anew.
Rules rules_for(const ConfigSource& source, ConfigUse use, const std::function<bool(const fs::path&)>& is_fresh);

// load_config, under those rules.
Config load_run_config(ConfigSource source, ConfigUse use, bool fresh);

}  // namespace ballast::checkpoint
