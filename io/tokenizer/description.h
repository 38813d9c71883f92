#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "io/files.h"
#include "io/tokenizer/steps.h"

namespace ballast {
struct TokenChanges;
}

// Reads a tokenizer's files into a Description, from which a Tokenizer is built.
namespace ballast::tokenizer {

// The special tokens that every tokenizer of transformers has a name for.
inline constexpr std::array named_token_keys{"bos_token", "eos_token", "unk_token", "sep_token",
                                             "pad_token", "cls_token", "mask_token"};

struct AddedToken {
  std::string content;
  bool special = false;
  bool normalized = false;   // looked for after normalisation, not before
  bool lstrip = false;       // swallows the white space before it
  bool rstrip = false;       // and after it
  bool single_word = false;  // doesn't match inside a word
  std::optional<int32_t> stated_id;
  bool from_config = false;  // the user's, and not the model's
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
  bool adds_bos = false;  // in place of a post-processor
  bool adds_eos = false;
  std::vector<Decoder> decoders;
  std::map<std::string, std::string> named_tokens;  // such as eos_token
  std::vector<std::string> extra_tokens;            // special ones that have no name
  std::map<std::string, std::string> stages;        // the JSON that the steps came from, by its key in tokenizer.json
};

Description read_tokenizer_json(const fs::path& file);

// Takes the normalizer, pre_tokenizer and decoder from `stages`, which is JSON in the form of a tokenizer.json.
void replace_steps(const std::string& stages, Description& description);

// vocab.json and merges.txt.
BpeDescription read_vocabulary_and_merges(const fs::path& folder);

// The text of a tokenizer.json, with `list`, which is JSON, for its added tokens.
std::string with_added_tokens(const fs::path& file, std::string_view list);

// The folder's tokenizer, with the changes that transformers 5 makes to it, and then those of the config.
Description read_model_folder(const fs::path& folder, const TokenChanges& changes);

// Returns, by name, the files to replace in the folder that `description` was read from, so that the folder gives this
// tokenizer without the config's changes.
std::map<std::string, std::string> changed_files(const Description& description,
                                                 const std::map<int32_t, AddedToken>& added);

}  // namespace ballast::tokenizer
