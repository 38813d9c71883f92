#pragma once

#include <map>
#include <string>

#include "io/files.h"

namespace ballast {

// A model's files other than its weights: its config, tokenizer and chat templates. Maps each file's path within the
// model's folder to its contents.
using ModelFiles = std::map<std::string, std::string>;

ModelFiles read_model_files(const fs::path& folder);

void write_model_files(const ModelFiles& files, const fs::path& folder);

}  // namespace ballast
