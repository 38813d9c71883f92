#pragma once

#include <string>

#include "io/config/config.h"

namespace ballast {

// The text of the result's generation_config.json: the model's own, which also stops at each token that ends a trained
// turn or text, and has the config's special tokens. Empty if the model's own file serves as it is.
std::string generation_config(const DataConfig& data, const fs::path& model_folder);

}  // namespace ballast
