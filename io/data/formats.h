#pragma once

#include "io/data/encoder.h"
#include "io/hash.h"

// What a record means: the part of preparation that depends on a data set's `type` and on the tokenizer.
namespace ballast {

// One for each of `datasets`, which are the config's own or its `test_datasets`.
std::vector<Encoder> encoders_for(const std::vector<DatasetConfig>& datasets, const DataConfig& data,
                                  const fs::path& model_folder, int64_t vocab_size);

// Adds to `key` everything that decides the output of the data's encoders, except the records themselves.
void add_formats(Fingerprint& key, const DataConfig& data, const fs::path& model_folder);

// Checks `eot_tokens`, `train_on_eot` and `chat_template_kwargs`. Returns the report's lines on those that have no
// effect, each after a line break.
std::string review_chat_keys(const Config& config, const fs::path& model_folder);

}  // namespace ballast
