#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/tokenizer/description.h"

namespace ballast::tokenizer {

// What transformers takes from a tokenizer.model.
struct SentencePieceModel {
  BpeDescription model;                             // its merges are worked out from the pieces
  std::vector<AddedToken> symbols;                  // control and user-defined pieces
  std::map<std::string, std::string> named_tokens;  // bos_token, eos_token and unk_token, if it has them
  bool has_character_map = false;                   // a normaliser of its own
};

// Refuses all but BPE with byte fallback.
SentencePieceModel read_sentencepiece(const fs::path& file);

}  // namespace ballast::tokenizer
