#pragma once

#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/tokenizer/tokenizer.h"

namespace ballast {

// The tokens that ask a trained model for its answer to `text`: in the form of the first data set, unless `raw`.
std::vector<int32_t> prompt_ids(const std::string& text, bool raw, const DataConfig& data, const fs::path& model_folder,
                                const Tokenizer& tokenizer, int64_t vocab_size);

// The ids of the tokens at which transformers' generate stops.
std::vector<int32_t> stop_ids(const fs::path& model_folder);

}  // namespace ballast
