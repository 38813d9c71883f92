#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "io/files.h"
#include "io/tokenizer/steps.h"

namespace ballast::tokenizer {

struct AddedToken {
  std::string content;
  bool special = false;
  bool normalized = false;   // looked for after normalisation, not before
  bool lstrip = false;       // swallows the white space before it
  bool rstrip = false;       // and after it
  bool single_word = false;  // doesn't match inside a word
  std::optional<int32_t> stated_id;
};

struct BpeOptions {
  bool byte_level = false;     // the vocabulary spells bytes, not characters
  bool byte_fallback = false;  // a character outside the vocabulary becomes tokens such as <0xE2>
  bool fuse_unk = false;
  bool ignore_merges = false;  // a word in the vocabulary is taken whole
  std::optional<std::string> unk_token;
};

struct BpeDescription {
  std::vector<std::pair<std::string, int32_t>> vocabulary;
  std::vector<std::pair<std::string, std::string>> merges;
  BpeOptions options;
};

// What a tokenizer's files say, before the parts are checked against each other.
struct Description {
  fs::path file;
  std::vector<AddedToken> added_tokens;  // of two with the same content, the later one's settings hold
  std::vector<Normalizer> normalizers;
  std::vector<PreTokenizer> pre_tokenizers;
  BpeDescription model;
  std::vector<int32_t> ids_before;  // what the post-processor puts around a text
  std::vector<int32_t> ids_after;
  std::vector<Decoder> decoders;
};

Description read_tokenizer_json(const fs::path& file);

// The folder's tokenizer.json, with the changes that transformers 5 makes to it.
Description read_model_folder(const fs::path& folder);

}  // namespace ballast::tokenizer
