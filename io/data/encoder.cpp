#include "io/data/encoder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/error.h"

namespace ballast {

void for_each_piece(const EncodedSample& sample, int64_t sequence_len,
                    const std::function<void(const EncodedSample&)>& take) {
  const int64_t size = std::ssize(sample.ids);
  if (!sample.may_be_cut || size <= sequence_len) {
    take(sample);
    return;
  }
  for (int64_t begin = 0; begin < size; begin += sequence_len) {
    const int64_t end = std::min(begin + sequence_len, size);
    take({.ids = {sample.ids.begin() + begin, sample.ids.begin() + end},
          .labels = {sample.labels.begin() + begin, sample.labels.begin() + end}});
  }
}

std::vector<int32_t> ids_of(std::span<const Token> tokens, const Tokenizer& tokenizer, int64_t vocab_size) {
  std::vector<int32_t> ids;
  ids.reserve(tokens.size());
  for (const Token& token : tokens) {
    if (token.id >= vocab_size) {
      throw InputError("the token {:?} has the id {}, and the model's ids are 0 to {}. Use the model's own tokenizer.",
                       tokenizer.decode({&token.id, 1}), token.id, vocab_size - 1);
    }
    ids.push_back(token.id);
  }
  return ids;
}

std::string keys_of(const Json& object) {
  std::string keys;
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    if (keys.size() > 200) return keys + " and more";
    keys += fmt::format("{}`{:.40}`", keys.empty() ? "" : ", ", key);
  }
  return keys.empty() ? "empty braces" : keys;
}

}  // namespace ballast
