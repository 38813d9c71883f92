#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/json.h"
#include "io/tokenizer/tokenizer.h"

namespace ballast {

struct EncodedSample {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // as many as the ids
  bool lost_reasoning = false;  // the record has reasoning that the chat template leaves out
  std::string unknown_role;     // one that is neither usual nor trained, and may be misspelt
};

// Turns one data set's records into samples, on several threads at once. The caller names the place of an InputError.
using Encoder = std::function<EncodedSample(Json record)>;

// For records that hold `input_ids` and `labels`.
Encoder pretokenized_encoder(int64_t vocab_size);

// For `type: chat_template`. The ids are those of transformers' apply_chat_template.
Encoder chat_encoder(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder,
                     const Tokenizer& tokenizer, int64_t vocab_size);

// For messages: "`prompt`, `answer`".
std::string keys_of(const Json& object);

}  // namespace ballast
