#pragma once

#include <cstdint>
#include <string>

#include "io/data/prepared.h"

namespace ballast {

// Writes JSON Lines of `input_ids` and `labels`, one for each sample, in file order. The file appears whole or not at
// all.
void export_samples(const Split& split, const fs::path& path);

// The first `count` training samples, with the trained tokens between ⟦ and ⟧: as text, or as ids if `model_folder` has
// no tokenizer.
std::string show_samples(const PreparedData& data, const Config& config, const fs::path& model_folder, int64_t count,
                         bool colour);

}  // namespace ballast
