#include "io/tokenizer/tokenizer.h"

#include "tests/fuzz/fuzz.h"

// The input is a tokenizer.json, a zero byte, and a text to encode.
void ballast::fuzz::try_input(std::string_view input) {
  const std::string_view json = input.substr(0, input.find('\0'));
  const std::string_view text = input.substr(std::min(json.size() + 1, input.size()));
  const Tokenizer tokenizer(file_with(json));
  std::vector<int32_t> ids;
  for (const Token& token : tokenizer.encode(text, true)) {
    require(token.id >= 0 && token.id < tokenizer.size() && token.begin <= token.end && token.end <= text.size());
    ids.push_back(token.id);
  }
  tokenizer.decode(ids);
}
