#include "io/data/encoder.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "io/error.h"

namespace ballast {

int64_t longest_kept(const DataConfig& data) {
  return data.excess == DataConfig::Excess::truncate ? std::numeric_limits<int32_t>::max() : data.sequence_len;
}

int64_t overlong_count(std::initializer_list<std::string_view> texts, const Tokenizer& tokenizer,
                       int64_t sequence_len) {
  constexpr size_t large_bytes = size_t{1} << 20;
  if (std::ranges::none_of(texts, [](std::string_view text) { return text.size() > large_bytes; })) return 0;
  int64_t count = 0;
  for (const std::string_view text : texts)
    tokenizer.encode_in_parts(text, false, [&](std::span<const Token> tokens) { count += std::ssize(tokens); });
  return count > sequence_len + std::ssize(texts) ? count : 0;  // each text may yet lose a BOS
}

void for_each_piece(const EncodedSample& sample, int64_t sequence_len,
                    const std::function<void(const EncodedSample&)>& take) {
  if (!sample.plain_text) {
    take(sample);
    return;
  }
  EncodedSample piece;
  const auto pass_on = [&] {
    piece.labels = piece.ids;
    take(piece);
    piece.ids.clear();
  };
  sample.plain_text([&](std::span<const int32_t> ids) {
    for (const int32_t id : ids) {
      if (std::ssize(piece.ids) == sequence_len) pass_on();
      piece.ids.push_back(id);
    }
  });
  pass_on();
}

Encoder accounting(Rules rules, std::function<EncodedSample(Fields& record, Account& account)> encode) {
  return [rules, encode = std::move(encode)](Json record) {
    Account account(rules);
    Fields fields(record, account);
    EncodedSample sample = encode(fields, account);
    fields.report_others();
    sample.account = std::move(account);
    return sample;
  };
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

}  // namespace ballast
