#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"

namespace ballast {

struct TokenChanges;

// `begin` and `end` are byte offsets into the text as it was given, before normalisation, and are never trimmed of
// spaces. They cover whole characters, so tokens that share a character overlap. They are both 0 for a token that the
// post-processor adds.
struct Token {
  int32_t id;
  uint32_t begin;
  uint32_t end;
};

// A BPE tokenizer in Hugging Face's format. It is immutable, so it is thread-safe and cheap to copy.
class Tokenizer {
 public:
  // Gives the ids that the `tokenizers` library gives. Truncation and padding saved in the file are ignored.
  explicit Tokenizer(const fs::path& tokenizer_json);

  // Gives the ids that transformers' AutoTokenizer gives, which also reads the files beside tokenizer.json.
  // Without that file, it reads tokenizer.model, or vocab.json and merges.txt.
  static Tokenizer of_model(const fs::path& folder);
  // Also applies a config's `special_tokens` and `tokens`.
  static Tokenizer of_model(const fs::path& folder, const TokenChanges& changes);

  // Throws InputError if `text` isn't UTF-8.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens) const;

  // Gives the ids of `encode` to `take`, a few thousand at a time, for a text whose tokens would take too much memory.
  // The tokens have no offsets, except that `end` is 0 in a token that the post-processor added.
  using TokenSink = std::function<void(std::span<const Token>)>;
  void encode_in_parts(std::string_view text, bool add_special_tokens, const TokenSink& take) const;

  // Keeps special tokens, and skips an id that has no token. Bytes that don't form a character become U+FFFD.
  std::string decode(std::span<const int32_t> ids) const;

  std::optional<int32_t> id_of(std::string_view token) const;
  bool is_added(int32_t id) const;
  bool is_special(int32_t id) const;
  int32_t size() const;  // the highest id + 1

  // These are for a tokenizer of a model.
  const std::map<std::string, std::string>& named_tokens() const;  // such as eos_token
  std::optional<int32_t> id_of_named(const std::string& name) const;
  const std::map<int32_t, std::string>& new_tokens() const;  // those that only the changes gave it
  // By name, the files to replace in the model's folder, so that it gives this tokenizer without the config's changes.
  std::map<std::string, std::string> changed_files() const;

 private:
  struct Pipeline;
  explicit Tokenizer(std::shared_ptr<const Pipeline> pipeline);

  std::shared_ptr<const Pipeline> pipeline_;
};

}  // namespace ballast
