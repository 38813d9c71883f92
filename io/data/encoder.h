#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/data/fields.h"
#include "io/tokenizer/tokenizer.h"

namespace ballast {

using IdSink = std::function<void(std::span<const int32_t>)>;

struct EncodedSample {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // as many as the ids
  std::string unknown_role;     // one that is neither usual nor trained, and may be misspelt
  Account account;

  // The tokens of a large record would take many times its own memory, so one of these may stand in for them.
  int64_t overlong_count = 0;                     // of a sample that is too long to keep
  std::function<void(const IdSink&)> plain_text;  // passes on ids that are all trained, and may be cut anywhere

  // A record of preference data has no tokens of its own, but these: each is its prompt with one of its answers.
  std::vector<EncodedSample> answers;

  int64_t length() const { return std::max(std::ssize(ids), overlong_count); }
};

// An encoder needn't give the tokens or the labels of a sample that has more than this many.
int64_t longest_kept(const DataConfig& data);

// The number of tokens in a large text, if that is certainly over `sequence_len`; otherwise 0.
int64_t overlong_count(std::initializer_list<std::string_view> texts, const Tokenizer& tokenizer, int64_t sequence_len);

// Passes on the sample, or, of plain text, each `sequence_len` tokens of it.
void for_each_piece(const EncodedSample& sample, int64_t sequence_len,
                    const std::function<void(const EncodedSample&)>& take);

// Turns one data set's records into samples, on several threads at once. The caller names the place of an InputError.
using Encoder = std::function<EncodedSample(Json record)>;

// Every Encoder is made by this, so that whatever `encode` doesn't take of a record is in the sample's account.
Encoder accounting(Rules rules, std::function<EncodedSample(Fields& record, Account& account)> encode);

// For records that hold `input_ids` and `labels`.
Encoder pretokenized_encoder(int64_t vocab_size, Rules rules = Rules::current);

// For `type: chat_template` and `sharegpt`. The ids are those of transformers' apply_chat_template.
Encoder chat_encoder(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder,
                     const Tokenizer& tokenizer, int64_t vocab_size);

// For `type: alpaca`, `dolly` and a format of the user's own.
Encoder instruction_encoder(const DatasetConfig& dataset, const DataConfig& data, const Tokenizer& tokenizer,
                            int64_t vocab_size);

Encoder completion_encoder(const DatasetConfig& dataset, Rules rules, const Tokenizer& tokenizer, int64_t vocab_size);

// For every type of data set in a run that has `rl`.
Encoder preference_encoder(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder,
                           const Tokenizer& tokenizer, int64_t vocab_size);

// Refuses a token that the model has no embedding for.
std::vector<int32_t> ids_of(std::span<const Token> tokens, const Tokenizer& tokenizer, int64_t vocab_size);

}  // namespace ballast
