// What a result says about itself, for people and for `ballast eval` and `generate`.
#pragma once

#include "checkpoint/reader.h"

namespace ballast::checkpoint {

inline const std::string card_file = "README.md";
inline const std::string settings_file = "training.yaml";

// Writes the model card, and the run's settings, into the folder of a result that is made from this checkpoint.
void describe_result(const Reader& reader, bool is_merged, const fs::path& folder);

}  // namespace ballast::checkpoint
