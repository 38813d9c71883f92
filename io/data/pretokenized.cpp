#include <nlohmann/json.hpp>

#include "io/data/encoder.h"
#include "io/data/prepared.h"
#include "io/error.h"

namespace ballast {
namespace {

std::vector<int32_t> read_tokens(const Json& record, const char* key, int64_t vocab_size, bool may_be_untrained) {
  const auto list = record.find(key);
  if (list == record.end()) {
    throw InputError(
        "the record has no `{}`, only {}. A data set with no `type` needs `input_ids` and `labels`; for conversations, "
        "set `type: chat_template` or `sharegpt`, and for other text `alpaca`, `dolly` or `completion`.",
        key, keys_of(record));
  }
  if (!list->is_array()) throw InputError("`{}` is of type {}. Make it a list of integers.", key, list->type_name());
  std::vector<int32_t> tokens;
  tokens.reserve(list->size());
  for (const Json& item : *list) {
    if (!item.is_number_integer()) {
      throw InputError("{}[{}] is {:.40}. Make it an integer.", key, tokens.size(), item.dump());
    }
    const auto value = item.get<double>();  // holds signed and unsigned alike
    if ((value < 0 || value >= static_cast<double>(vocab_size)) && (!may_be_untrained || value != untrained_label)) {
      throw InputError("{}[{}] is {}, and the model's ids are 0 to {}. Tokenise with this model's tokenizer{}.", key,
                       tokens.size(), item.dump(), vocab_size - 1,
                       may_be_untrained ? ", and mark untrained tokens with -100" : "");
    }
    tokens.push_back(static_cast<int32_t>(value));
  }
  return tokens;
}

}  // namespace

Encoder pretokenized_encoder(int64_t vocab_size) {
  return [vocab_size](const Json& record) {
    EncodedSample sample{read_tokens(record, "input_ids", vocab_size, false),
                         read_tokens(record, "labels", vocab_size, true)};
    if (sample.ids.size() != sample.labels.size()) {
      throw InputError("there are {} input_ids and {} labels. Give each token its label, unshifted, or -100.",
                       sample.ids.size(), sample.labels.size());
    }
    return sample;
  };
}

}  // namespace ballast
