#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/config/config.h"

// What a config's `special_tokens` and `tokens` do to the model's tokenizer.
namespace ballast {

// Returns the tokens that `changes` add to the model's tokenizer, by the ids that they get.
std::map<int32_t, std::string> new_tokens(const TokenChanges& changes, const fs::path& model_folder);

// By name, the files that a result needs in place of the folder's own, so that it tokenises, formats and stops as it
// was trained to: the tokenizer's, chat_template.jinja and generation_config.json. Only those that differ.
std::map<std::string, std::string> trained_model_files(const DataConfig& data, const fs::path& model_folder);

}  // namespace ballast
