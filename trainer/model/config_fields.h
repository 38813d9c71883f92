#pragma once

#include <string>
#include <vector>

#include "io/config/config.h"

namespace ballast {

// Accounts for every field of a config.json that read_architecture accepts, so that none is ignored in silence. Throws
// an InputError that names a field which asks for unsupported arithmetic, or which contradicts another. Returns the
// unknown fields that are set; transformers builds the same model without them. An unknown field in the job's
// `model_config` is refused instead, as it must be a mistake.
std::vector<std::string> check_config_fields(const fs::path& model_folder, const Config& job);

}  // namespace ballast
