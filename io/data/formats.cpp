#include "io/data/formats.h"

#include <algorithm>
#include <map>

#include "io/data/chat_format.h"
#include "io/data/prepared.h"
#include "io/data/turn_ends.h"
#include "io/error.h"

namespace ballast {
namespace {

using Type = DatasetConfig::Type;

bool holds_text(const DatasetConfig& dataset) { return dataset.type != Type::pretokenized; }

void add_list(Fingerprint& key, const std::vector<std::string>& list) {
  key.add(std::ssize(list));
  for (const std::string& item : list) key.add(item);
}

void add_mapping(Fingerprint& key, const std::map<std::string, std::string>& mapping) {
  key.add(std::ssize(mapping));
  for (const auto& [name, value] : mapping) key.add(name).add(value);
}

void add_format(Fingerprint& key, const DatasetConfig& dataset) {
  key.add(static_cast<int64_t>(dataset.type)).add(static_cast<int64_t>(dataset.train_on_eos));
  key.add(dataset.drop_system_message.value_or(false));
  add_list(key, {dataset.field, dataset.field_messages, dataset.field_tools, dataset.message_field_role,
                 dataset.message_field_content, dataset.field_system, dataset.message_field_training,
                 dataset.message_field_training_detail});
  add_mapping(key, dataset.message_fields);
  add_list(key, dataset.roles_to_train);
  add_mapping(key, dataset.role_of);
  const PromptFormat& prompt = dataset.prompt;
  add_list(key, {prompt.system_prompt, prompt.system_format, prompt.field_system, prompt.field_instruction,
                 prompt.field_input, prompt.field_output, prompt.format, prompt.no_input_format});
  // These add nothing unless they are set, so that data which was prepared without them is still found.
  if (dataset.train_on_eot) key.add("train_on_eot").add(static_cast<int64_t>(*dataset.train_on_eot));
  if (!dataset.chat_template_kwargs.empty()) key.add("own chat_template_kwargs").add(dataset.chat_template_kwargs);
  if (!dataset.field_thinking.empty()) key.add("field_thinking").add(dataset.field_thinking);
  if (!dataset.template_thinking_key.empty()) key.add("template_thinking_key").add(dataset.template_thinking_key);
  if (dataset.split_thinking) key.add("split_thinking");
  if (dataset.trains_last_turn) key.add("turns_to_train");
}

void add_preference_format(Fingerprint& key, const DatasetConfig& dataset) {
  const PromptFormat& own = dataset.prompt;
  add_list(key, {dataset.variant, dataset.field_chosen, dataset.field_rejected, own.field_prompt, own.field_chosen,
                 own.field_rejected, own.field_completion, own.field_label, own.prompt_format, own.chosen_format,
                 own.rejected_format, own.completion_format});
}

// Those that are set, of the keys that only conversations use.
std::vector<std::string_view> chat_keys_of(const DatasetConfig& dataset) {
  std::vector<std::string_view> keys;
  if (dataset.train_on_eot) keys.emplace_back("train_on_eot");
  if (!dataset.chat_template_kwargs.empty()) keys.emplace_back("chat_template_kwargs");
  if (!dataset.field_thinking.empty()) keys.emplace_back("field_thinking");
  if (!dataset.template_thinking_key.empty()) keys.emplace_back("template_thinking_key");
  if (dataset.split_thinking) keys.emplace_back("split_thinking");
  if (dataset.trains_last_turn) keys.emplace_back("turns_to_train");
  return keys;
}

bool has_chat_keys(const DataConfig& data) {
  return !data.eot_tokens.empty() || !data.chat_template_kwargs.empty() || !data.default_system_message.empty();
}

// Gathers what review_chat_keys says. It names no paths, because the report is stored with the prepared data.
class ChatKeyReview {
 public:
  ChatKeyReview(const DataConfig& data, const fs::path& model_folder) : data_(data), model_folder_(model_folder) {}

  void add(const DatasetConfig& dataset, std::string_view place) {
    if (may_hold_conversations(dataset, data_, model_folder_)) {
      if (!chat_keys_of(dataset).empty() || has_chat_keys(data_)) add_conversations(dataset, place);
      return;
    }
    for (const std::string_view key : chat_keys_of(dataset))
      lines_ += fmt::format("\n`{}.{}` has no effect, because that data set holds no conversations.", place, key);
  }

  std::string lines() const {
    std::string lines = lines_;
    if (!tokenizer_) {
      constexpr const char* idle = "\n`{}` has no effect on the data, because no data set holds conversations.";
      if (!data_.eot_tokens.empty()) lines += fmt::format(idle, "eot_tokens");
      if (!data_.chat_template_kwargs.empty()) lines += fmt::format(idle, "chat_template_kwargs");
      if (!data_.default_system_message.empty() && !data_.preference)
        lines += fmt::format(idle, "default_system_message");
    }
    for (const auto& [token, is_written] : written_)
      if (!is_written)
        lines += fmt::format("\nThe chat template doesn't have {:?}. Correct it in eot_tokens, or remove it.", token);
    for (const auto& [name, is_read] : read_)
      if (!is_read)
        lines += fmt::format("\nThe chat template doesn't read {:?}. Correct it in chat_template_kwargs, or remove it.",
                             name);
    return lines;
  }

 private:
  void add_conversations(const DatasetConfig& dataset, std::string_view place) {
    if (!tokenizer_) tokenizer_ = Tokenizer::of_model(model_folder_, data_.tokens);
    const ChatFormat format = format_for(dataset, data_, model_folder_, *tokenizer_);
    const TurnEnds ends(dataset, data_, *tokenizer_);
    for (const std::string& token : data_.eot_tokens) written_[token] |= format.may_write(token);
    const Json variables = template_variables(dataset, data_);
    for (const auto& item : variables.items()) read_[item.key()] |= format.mentions(item.key());
    if (const std::string& key = dataset.template_thinking_key; !key.empty() && !format.mentions(key)) {
      lines_ += fmt::format("\nThe chat template doesn't read {:?}. Correct `{}.template_thinking_key`, or remove it.",
                            key, place);
    }
    if (data_.train_on_inputs && dataset.train_on_eot) {
      lines_ += fmt::format("\n`{}.train_on_eot` has no effect, because train_on_inputs trains every token.", place);
    } else if (ends.both_decide_eos() && format.may_write(format.eos_token())) {
      lines_ +=
          fmt::format("\nIn `{}`, the EOS token is trained wherever train_on_eos or train_on_eot says so.", place);
    }
  }

  const DataConfig& data_;
  const fs::path& model_folder_;
  std::optional<Tokenizer> tokenizer_;  // loaded for the first data set of conversations
  std::string lines_;
  // One data set's template is enough for each.
  std::map<std::string, bool> written_;
  std::map<std::string, bool> read_;
};

}  // namespace

bool needs_tokenizer(const DataConfig& data) {
  return data.preference || std::ranges::any_of(data.datasets, holds_text) ||
         std::ranges::any_of(data.test_datasets, holds_text);
}

std::vector<Encoder> encoders_for(const std::vector<DatasetConfig>& datasets, const DataConfig& data,
                                  const fs::path& model_folder, int64_t vocab_size) {
  std::optional<Tokenizer> tokenizer;
  if (data.preference || std::ranges::any_of(datasets, holds_text))
    tokenizer = Tokenizer::of_model(model_folder, data.tokens);
  const auto encoder_for = [&](const DatasetConfig& dataset) {
    if (data.preference) return preference_encoder(dataset, data, model_folder, *tokenizer, vocab_size);
    switch (dataset.type) {
      case Type::chat_template:
      case Type::sharegpt:
        return chat_encoder(dataset, data, model_folder, *tokenizer, vocab_size);
      case Type::alpaca:
      case Type::dolly:
      case Type::custom:
        return instruction_encoder(dataset, data, *tokenizer, vocab_size);
      case Type::completion:
        return completion_encoder(dataset, data.rules, *tokenizer, vocab_size);
      case Type::pretokenized:
      case Type::chatml:
      case Type::llama3:
        break;
    }
    return pretokenized_encoder(vocab_size, data.rules);
  };
  std::vector<Encoder> encoders;
  std::ranges::transform(datasets, std::back_inserter(encoders), encoder_for);
  return encoders;
}

void add_formats(Fingerprint& key, const DataConfig& data, const fs::path& model_folder) {
  key.add(static_cast<int64_t>(data.rules));
  for (const auto* datasets : {&data.datasets, &data.test_datasets}) {
    key.add(std::ssize(*datasets));
    for (const DatasetConfig& dataset : *datasets) {
      add_format(key, dataset);
      if (data.preference) add_preference_format(key.add(static_cast<int64_t>(*data.preference)), dataset);
      key.add(template_for(dataset, data, model_folder).text);
    }
  }
  if (has_chat_keys(data)) add_list(key.add("chat keys").add(data.chat_template_kwargs), data.eot_tokens);
  if (!data.default_system_message.empty()) key.add("default_system_message").add(data.default_system_message);
  if (!needs_tokenizer(data)) return;
  key.add(data.train_on_inputs);
  add_mapping(key, data.tokens.special);
  add_list(key, data.tokens.added);
  add_list(key, data.tokens.additional_special);
  for (const char* name : {"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tokenizer_config.json",
                           "special_tokens_map.json", "added_tokens.json", "config.json", "chat_template.jinja",
                           "chat_template.json", "additional_chat_templates/tool_use.jinja"}) {
    if (fs::exists(model_folder / name)) key.add(name).add_contents(model_folder / name);
  }
}

std::string review_chat_keys(const Config& config, const fs::path& model_folder) {
  const DataConfig& data = config.data;
  ChatKeyReview review(data, model_folder);
  for (const auto& [name, datasets] : {std::pair("datasets", &data.datasets), {"test_datasets", &data.test_datasets}}) {
    for (size_t index = 0; index < datasets->size(); ++index) {
      const std::string place = fmt::format("{}.{}", name, index);
      try {
        review.add((*datasets)[index], place);
      } catch (const InputError& error) {
        throw InputError("{}: for {}, {}", text_of(config.file), place, error.what());
      }
    }
  }
  return review.lines();
}

}  // namespace ballast
