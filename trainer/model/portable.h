#pragma once

#include "io/json.h"
#include "trainer/model/model_files.h"

namespace ballast {

// The config, tokenizer and template files for a run's result, made from the folder of those that the run trained with.
// They are rewritten to mean the same to transformers 4.56 and 5, and to the `tokenizers` library.
ModelFiles portable_files(const fs::path& trained);

// Only the config.json that portable_files gives.
Json portable_config(const fs::path& trained);

}  // namespace ballast
