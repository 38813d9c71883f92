// Turns a user's questions into the tokens that ask a trained model for its answers.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "io/data/encoder.h"

namespace ballast {

struct PromptStyle {
  bool is_raw = false;  // a text is continued as it stands
  std::string system;   // for the records that have no system prompt of their own
};

// The encoder puts a record into the form of the first of the config's data sets, up to where the answer would start.
// The record is a conversation, or has a text under a key such as `prompt`. Only the samples' ids are filled.
Encoder prompt_encoder(const PromptStyle& style, const DataConfig& data, const fs::path& model_folder,
                       const Tokenizer& tokenizer, int64_t vocab_size);

struct Prompt {
  Json record;
  std::vector<int32_t> ids;
};

// Reads a file in any format that training reads, or a text file with a prompt on each line. It logs what the encoder
// has left out. An error names the record's place.
std::vector<Prompt> read_prompts(const fs::path& path, const Encoder& encode);

// The ids of the tokens at which transformers' generate stops.
std::vector<int32_t> stop_ids(const fs::path& model_folder);

}  // namespace ballast
