#include "io/data/prompt.h"

#include <limits>

#include "io/data/chat_format.h"
#include "io/data/conversation.h"
#include "io/data/form.h"
#include "io/data/preference_format.h"
#include "io/data/source.h"
#include "io/data/white_space.h"
#include "io/error.h"
#include "io/log.h"

namespace ballast {
namespace {

using Type = DatasetConfig::Type;

// A table's cell holds a list of turns as JSON.
bool holds_turns(const Json& value) {
  const Json turns = value.is_string() ? Json::parse(value.get<std::string>(), nullptr, false) : value;
  return value.is_array() || (turns.is_array() && !turns.empty() && turns[0].contains("role"));
}

class PromptEncoder {
 public:
  PromptEncoder(PromptStyle style, DataConfig data, const fs::path& model_folder, Tokenizer tokenizer,
                int64_t vocab_size)
      : style_(std::move(style)), data_(std::move(data)), tokenizer_(std::move(tokenizer)), vocab_size_(vocab_size) {
    data_.sequence_len = std::numeric_limits<int32_t>::max();  // a prompt is never dropped for its length
    if (!data_.datasets.empty()) dataset_ = data_.datasets.front();
    // Tokens made elsewhere were most likely made with the model's own template.
    const bool is_tokens = dataset_.type == Type::pretokenized;
    if (style_.is_raw) {
      refuse_system("--raw");
    } else if (may_hold_conversations(dataset_, data_, model_folder) ||
               (is_tokens && has_chat_template(model_folder))) {
      chat_ = format_for(dataset_, data_, model_folder, tokenizer_);
    } else if (is_tokens || dataset_.type == Type::completion) {
      refuse_system("plain text");
    } else if (data_.preference) {
      refuse_system("this type of preference data");
      preference_.emplace(dataset_, data_, model_folder, tokenizer_);
    } else {
      if (dataset_.type != Type::custom) refuse_system("the format that the model was trained on");
      if (!style_.system.empty()) dataset_.prompt.system_prompt = style_.system;
      instructions_ = instruction_encoder(dataset_, data_, tokenizer_, vocab_size_);
    }
  }

  EncodedSample operator()(Json record) const {
    Account account;
    Fields fields(record, account);
    if (preference_ && (record.contains("chosen") || record.contains("completion"))) {
      // A record of the training data has its prompt where the data set's type says.
      std::vector<int32_t> ids = encoded(preference_->read(fields, account).prompt, true);
      return {.ids = std::move(ids), .account = std::move(account)};
    }
    const std::string turns = key_of_turns(record);
    EncodedSample sample;
    if (!turns.empty()) {
      sample.ids = of_conversation(fields, turns, account);
    } else if (instructions_) {
      return of_instruction(record);
    } else {
      sample.ids = of_text(fields, account);
      fields.report_others();
    }
    sample.account = std::move(account);
    return sample;
  }

 private:
  void refuse_system(std::string_view form) const {
    if (!style_.system.empty())
      throw InputError("--system: {} has no place for a system prompt. Put that text into the prompt.", form);
  }

  std::vector<int32_t> encoded(const std::string& text, bool adds_special_tokens) const {
    return ids_of(tokenizer_.encode(text, adds_special_tokens), tokenizer_, vocab_size_);
  }

  // Returns "" if the record is no conversation. TRL's records have their turns under `prompt`.
  std::string key_of_turns(const Json& record) const {
    for (const std::string& key :
         std::array<std::string, 4>{dataset_.field_messages, "messages", "conversations", "prompt"})
      if (record.contains(key) && (key == "prompt" ? holds_turns(record[key]) : holds_something(record[key])))
        return key;
    return "";
  }

  std::string take_text(Fields& record, Account& account) const {
    const PromptFormat& own = dataset_.prompt;
    for (const std::string& key : std::array<std::string, 7>{own.field_instruction, own.field_prompt, dataset_.field,
                                                             "prompt", "instruction", "question", "text"}) {
      Json* field = key.empty() ? nullptr : record.take(key);
      if (field == nullptr || field->is_null()) continue;
      std::string text = text_in(*field, key, account);
      if (text.empty()) throw InputError("`{}` is empty. Give the record a prompt, or remove it.", key);
      return text;
    }
    throw InputError("the record has no prompt, only {}. Put its text under `prompt`, or its turns under `messages`.",
                     keys_of(record.record()));
  }

  static std::string take_optional(Fields& record, const std::string& key, Account& account) {
    Json* field = record.take(key);
    return field == nullptr ? "" : text_in(*field, key, account);
  }

  std::vector<int32_t> rendered(Conversation conversation) const {
    add_default_system(conversation, style_.system.empty() ? data_.default_system_message : style_.system);
    try {
      return encoded(chat_->render(conversation.messages, conversation.tools, true).text, false);
    } catch (const InputError&) {
      if (!conversation.tools.is_null()) throw;
      // Some templates loop over the tools without asking whether there are any.
      return encoded(chat_->render(conversation.messages, Json::array(), true).text, false);
    }
  }

  std::vector<int32_t> of_conversation(Fields& record, const std::string& key, Account& account) const {
    if (!chat_)
      throw InputError("`{}` is a conversation, and {}. Put a text under `prompt` in its place.", key,
                       style_.is_raw ? "--raw takes only text" : "the model wasn't trained with a chat template");
    const bool is_as_trained = holds_conversations(dataset_) && key == dataset_.field_messages;
    DatasetConfig layout = is_as_trained
                               ? dataset_
                               : DatasetConfig{.type = key == "conversations" ? Type::sharegpt : Type::chat_template,
                                               .field_messages = key};
    layout.drop_system_message = dataset_.drop_system_message;
    // The settings that name fields must fit the training data, and needn't fit a question.
    Account unheeded;
    Conversation conversation = read_conversation(record, layout, Roles(layout, *chat_), unheeded);
    if (!conversation.messages.empty() && conversation.messages.back()["role"] == "assistant") {
      account.remark("The model's answer takes the place of the assistant's last turn");
      conversation.messages.erase(conversation.messages.size() - 1);
    }
    if (conversation.messages.empty())
      throw InputError("`{}` has no turn to answer. Add one, or remove the record.", key);
    return rendered(std::move(conversation));
  }

  std::vector<int32_t> of_text(Fields& record, Account& account) const {
    std::string text = take_text(record, account);
    if (const std::string input = take_optional(record, "input", account); !input.empty()) text += "\n\n" + input;
    const std::string system = take_optional(record, either(dataset_.field_system, "system"), account);
    if (!chat_) {
      if (!system.empty()) account.remark("The prompt leaves out the system field");
      return encoded(preference_ ? preference_->prompt_for(text) : text, true);
    }
    Conversation conversation{.messages = Json::array({{{"role", "user"}, {"content", text}}})};
    if (Json* tools = record.take(dataset_.field_tools); tools != nullptr && holds_something(*tools)) {
      unpack(*tools, dataset_.field_tools);
      conversation.tools = std::move(*tools);
    }
    add_default_system(conversation, system);
    return rendered(std::move(conversation));
  }

  // A record with an empty response is its prompt alone.
  EncodedSample of_instruction(Json record) const {
    const PromptFormat& own = dataset_.prompt;
    Json copy = record;
    Account account;
    Fields fields(copy, account);
    const std::string text = take_text(fields, account);
    // The question isn't also the system prompt or the input, even if the format reads one of those from `prompt`.
    const std::string instruction = either(own.field_instruction, "instruction");
    if (!record.contains(instruction)) record.erase("prompt");
    record[instruction] = text;
    const char* usual_output = dataset_.type == Type::dolly ? "response" : "output";
    record[either(own.field_output, usual_output)] = "";
    return instructions_(std::move(record));
  }

  PromptStyle style_;
  DataConfig data_;
  DatasetConfig dataset_;
  Tokenizer tokenizer_;
  int64_t vocab_size_;
  // At most one of these three is set. With none, a text is continued as it stands.
  std::optional<ChatFormat> chat_;
  std::optional<PreferenceFormat> preference_;
  Encoder instructions_;
};

void read_file(const DataFile& file, const Encoder& encode, Ledger& ledger, std::vector<Prompt>& prompts) {
  const std::unique_ptr<RecordReader> reader = open_records(file);
  for (RawRecord raw; reader->next(raw); raw = {}) {
    try {
      Json record = reader->parse(raw);
      if (file.type == FileType::text && is_blank(record["text"].get<std::string_view>())) continue;
      EncodedSample sample = encode(record);
      if (sample.ids.empty()) throw InputError("the prompt has no tokens. Give another, or remove the record.");
      reader->check(raw, sample.account);
      ledger.add(sample.account);
      prompts.push_back({std::move(record), std::move(sample.ids)});
    } catch (const InputError& error) {
      throw InputError("{}: {}", place_of(file.path, raw), error.what());
    }
  }
}

}  // namespace

Encoder prompt_encoder(const PromptStyle& style, const DataConfig& data, const fs::path& model_folder,
                       const Tokenizer& tokenizer, int64_t vocab_size) {
  return PromptEncoder(style, data, model_folder, tokenizer, vocab_size);
}

std::vector<Prompt> read_prompts(const fs::path& path, const Encoder& encode) {
  if (std::error_code absent; !fs::is_regular_file(path, absent))
    throw InputError("--prompts {} isn't a plain file. Name one of JSON Lines, CSV, Parquet or text.", text_of(path));
  // With this type no cell of a table is parsed, and a .txt file is lines of text.
  const Source source =
      find_source({.path = fs::absolute(path), .type = Type::completion}, "train", hub::Lookup::cached);
  Ledger ledger(Rules::current);
  std::vector<Prompt> prompts;
  for (const DataFile& file : source.parts.at(0).files) read_file(file, encode, ledger, prompts);
  if (prompts.empty()) throw InputError("{} has no records. Add some prompts.", text_of(path));
  if (const std::string remarks = ledger.close(source.name); !remarks.empty())
    log::info("{}:{}", text_of(path), remarks);
  return prompts;
}

std::vector<int32_t> stop_ids(const fs::path& model_folder) {
  const fs::path own = model_folder / "generation_config.json";
  const Json listed =
      read_json_object(fs::exists(own) ? own : model_folder / "config.json").value("eos_token_id", Json());
  std::vector<int32_t> ids;
  for (const Json& id : listed)  // of which a lone number is one
    if (id.is_number_integer()) ids.push_back(id);
  return ids;
}

}  // namespace ballast
