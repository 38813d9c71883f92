#include "io/data/preference_format.h"

#include <algorithm>

#include "io/data/conversation_audit.h"
#include "io/data/form.h"
#include "io/data/white_space.h"
#include "io/error.h"

namespace ballast {
namespace {

using Type = DatasetConfig::Type;

constexpr std::string_view field_remedy =
    "Choose the `type` that fits, or name the fields as docs/preferences.md says.";

// One of a record's answers, as the record has it: a text, a turn or a list of turns.
struct Given {
  std::string key;
  Json value;
  bool is_good;
};

std::string first_present(const Json& record, std::initializer_list<const char*> keys) {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return record.contains(key); });
  return found == keys.end() ? *keys.begin() : *found;
}

// A table's cell holds a list of turns as JSON. Any other text stays text, however much it looks like JSON.
Json unpacked(Json value, const std::string& role_field) {
  if (!value.is_string() || !value.get_ref<const std::string&>().starts_with('[')) return value;
  Json turns = Json::parse(value.get_ref<const std::string&>(), nullptr, false);
  return turns.is_array() && !turns.empty() && turns[0].contains(role_field) ? turns : value;
}

bool verdict_in(const Json& label, std::string_view key) {
  const std::string word = trimmed_lower_case(label.is_string() ? label.get<std::string>() : written(label));
  if (word == "true" || word == "1" || word == "1.0") return true;
  if (word == "false" || word == "0" || word == "0.0") return false;
  throw InputError("`{}` is {:.40}. Make it true for a good answer, and false for a bad one.", key, written(label));
}

// Whatever the order of their keys.
bool are_equal(const Json& one, const Json& other) { return nlohmann::json(one) == nlohmann::json(other); }

// TRL's rule for two texts that each start with the prompt. A space before the first difference goes to the answers.
size_t shared_length(std::string_view one, std::string_view other) {
  size_t length = std::ranges::mismatch(one, other).in1 - one.begin();
  while (length > 0 && length < one.size() && (static_cast<unsigned char>(one[length]) & 0xC0U) == 0x80) --length;
  return length > 0 && one[length - 1] == ' ' ? length - 1 : length;
}

}  // namespace

class PreferenceFormat::Reader {
 public:
  Reader(DatasetConfig dataset, const DataConfig& data, const fs::path& model_folder, const Tokenizer& tokenizer)
      : dataset_(std::move(dataset)),
        takes_single_answers_(data.preference == Preference::kto),
        default_system_(data.default_system_message) {
    if (!may_hold_conversations(dataset_, data, model_folder)) return;
    template_.emplace(format_for(dataset_, data, model_folder, tokenizer));
    roles_.emplace(dataset_, *template_);
  }

  JudgedTexts read(Fields& record, Account& account) const {
    std::vector<Given> answers = answers_in(record);
    if (answers.size() == 2 && are_equal(answers[0].value, answers[1].value))
      account.remark("The two answers are the same");
    const auto has_turns = [](const Given& it) { return it.value.is_structured(); };
    if (dataset_.type == Type::chatml || dataset_.type == Type::llama3)
      return in_fixed_markup(record, answers, account);
    const bool is_chat = dataset_.type == Type::pretokenized && (std::ranges::any_of(answers, has_turns) ||
                                                                 record.record().value("prompt", Json()).is_array());
    return is_chat || dataset_.type == Type::chat_template ? by_template(record, answers, account)
                                                           : as_plain_text(record, answers, account);
  }

  std::string prompt_for(const std::string& question) const {
    if (dataset_.type != Type::chatml && dataset_.type != Type::llama3)
      return prompt_form_.filled({question, default_system_});
    return (default_system_.empty() ? "" : fixed_turn("system", default_system_)) + fixed_turn("user", question) +
           fixed_header("assistant");
  }

 private:
  std::vector<Given> answers_in(Fields& record) const {
    const auto take = [&](const std::string& key, bool is_good) {
      return Given{key, unpacked(std::move(record.take_required(key, field_remedy)), dataset_.message_field_role),
                   is_good};
    };
    const auto key_of = [&](const std::string& own, const std::string& mapped,
                            std::initializer_list<const char*> usual) {
      return either(own, either(mapped, first_present(record.record(), usual)));
    };
    const PromptFormat& mapping = dataset_.prompt;
    const std::string chosen = key_of(dataset_.field_chosen, mapping.field_chosen, {"chosen", "chosen_response"});
    const std::string rejected =
        key_of(dataset_.field_rejected, mapping.field_rejected, {"rejected", "rejected_response"});
    const std::string completion = either(mapping.field_completion, "completion");
    if (!takes_single_answers_ || (record.take(completion) == nullptr && record.take(chosen) != nullptr))
      return {take(chosen, true), take(rejected, false)};
    const std::string label = either(mapping.field_label, "label");
    return {take(completion, verdict_in(record.take_required(label, field_remedy), label))};
  }

  static void note_if_empty(bool is_empty, Account& account) {
    if (is_empty) account.remark("An answer is empty");
  }

  std::string system_in(Fields& record, const std::string& setting, Account& account) const {
    Json* system = record.take_named("field_system", setting, "system");
    return either(system != nullptr ? text_in(*system, "system", account) : "", default_system_);
  }

  // For a mapping as the type, and for TRL's records of text.
  JudgedTexts as_plain_text(Fields& record, std::vector<Given>& answers, Account& account) const {
    std::vector<std::string> texts;
    texts.reserve(answers.size());
    for (Given& answer : answers) texts.push_back(text_in(answer.value, answer.key, account));
    const std::string key = either(dataset_.prompt.field_prompt, "prompt");
    std::string question;
    if (const Json* given = record.take(key);
        dataset_.type == Type::pretokenized && texts.size() == 2 && (given == nullptr || given->is_null())) {
      question = texts[0].substr(0, shared_length(texts[0], texts[1]));
      for (std::string& text : texts) text.erase(0, question.size());
    } else {
      question = text_in(record.take_required(key, field_remedy), key, account);
    }
    const std::string system = prompt_form_.uses(1) ? system_in(record, dataset_.prompt.field_system, account) : "";
    JudgedTexts result{prompt_form_.filled({question, system})};
    if (is_blank(question)) account.remark("The prompt is empty");
    if (!default_system_.empty() && !prompt_form_.uses(1))
      account.remark("Plain text has no place for default_system_message");
    for (size_t at = 0; at < texts.size(); ++at) {
      note_if_empty(is_blank(texts[at]), account);
      const Form& of_pair = at == 0 ? chosen_form_ : rejected_form_;
      const Form& form = texts.size() == 1 ? completion_form_ : of_pair;
      result.answers.push_back({result.prompt + form.filled({texts[at]}), answers[at].is_good});
    }
    return result;
  }

  std::string fixed_header(std::string_view role) const {
    return dataset_.type == Type::chatml ? fmt::format("<|im_start|>{}\n", role)
                                         : fmt::format("<|start_header_id|>{}<|end_header_id|>\n\n", role);
  }
  std::string fixed_ending() const { return dataset_.type == Type::chatml ? "<|im_end|>" : "<|eot_id|>"; }
  std::string fixed_turn(std::string_view role, const std::string& text) const {
    return fixed_header(role) + text + fixed_ending() + (dataset_.type == Type::chatml ? "\n" : "");
  }

  std::string question_key(const Json& record) const {
    if (dataset_.variant == "default") return first_present(record, {"prompt", "input", "question", "instruction"});
    const std::map<std::string, std::string> keys{{"argilla", "instruction"}, {"icr", "input"}, {"intel", "question"}};
    return keys.contains(dataset_.variant) ? keys.at(dataset_.variant) : "prompt";
  }

  static std::string member_of(const Json& turn, const std::string& key, Account& account) {
    if (!turn.contains(key)) throw InputError("a turn has no `{}`. Give each a role and a content.", key);
    Json copy = turn[key];  // text_in takes the text out, and a role may be read twice
    return text_in(copy, key, account);
  }

  std::string role_of(const Json& turn, Account& account) const {
    const std::string speaker = member_of(turn, dataset_.message_field_role, account);
    return dataset_.role_of.contains(speaker) ? dataset_.role_of.at(speaker) : speaker;
  }

  // Takes the turns before the last out of each answer, and returns them.
  static Json take_history(std::vector<Given>& answers) {
    Json history;
    for (Given& answer : answers) {
      if (!answer.value.is_array() || answer.value.size() < 2)
        throw InputError("`{}` isn't a list of a question and its answer. {}", answer.key, field_remedy);
      Json last = std::move(answer.value.back());
      answer.value.erase(answer.value.size() - 1);
      if (!history.is_null() && !are_equal(history, answer.value))
        throw InputError("the two conversations differ before their last turns. Give both answers the same prompt.");
      history = std::exchange(answer.value, std::move(last));
    }
    return history;
  }

  // For the types chatml.* and llama3.*, which write their markup themselves.
  JudgedTexts in_fixed_markup(Fields& record, std::vector<Given>& answers, Account& account) const {
    const std::string system = system_in(record, dataset_.field_system, account);
    const bool has_history = dataset_.variant == "argilla_chat" || answers[0].value.is_array();
    Json history = has_history ? take_history(answers) : Json();
    const std::string key = question_key(record.record());
    JudgedTexts result;
    const bool drops_system = dataset_.drop_system_message.value_or(false);
    if (has_history && drops_system && role_of(history[0], account) == "system") history.erase(0);
    if (!system.empty() && !drops_system && (history.empty() || role_of(history[0], account) != "system"))
      result.prompt = fixed_turn("system", system);
    if (dataset_.variant != "argilla_chat" && history.size() <= 1) {
      result.prompt += fixed_turn("user", text_in(record.take_required(key, field_remedy), key, account));
    } else {
      record.take(key);  // it repeats the first question
      for (const Json& turn : history) {
        const std::string role = role_of(turn, account);
        result.prompt += fixed_turn(role, member_of(turn, dataset_.message_field_content, account));
      }
    }
    result.prompt += fixed_header("assistant");
    for (Given& answer : answers) {
      if (has_history && role_of(answer.value, account) != "assistant")
        throw InputError("`{}` doesn't end with the assistant's turn. Check the turns' roles, or set `roles`.",
                         answer.key);
      const std::string text = answer.value.is_object()
                                   ? member_of(answer.value, dataset_.message_field_content, account)
                                   : text_in(answer.value, answer.key, account);
      note_if_empty(is_blank(text), account);
      result.answers.push_back({result.prompt + text + fixed_ending(), answer.is_good});
    }
    return result;
  }

  // A text stands for one turn of that role.
  Json turns_of(Json value, const char* role) const {
    if (value.is_array()) return value;
    if (value.is_object()) return Json::array({std::move(value)});
    return Json::array(
        {{{dataset_.message_field_role, role}, {dataset_.message_field_content, value.is_null() ? "" : value}}});
  }

  // TRL's rule for two conversations that each start with the prompt.
  static Json take_shared_turns(std::vector<Given>& answers) {
    if (answers.size() == 1) return take_history(answers);
    Json shared = Json::array();
    Json& one = answers[0].value;
    Json& other = answers[1].value;
    while (one.is_array() && other.is_array() && one.size() > 1 && other.size() > 1 && are_equal(one[0], other[0])) {
      shared.push_back(std::move(one[0]));
      one.erase(0);
      other.erase(0);
    }
    return shared;
  }

  // Leaves the answers without the prompt's turns.
  Json take_prompt_turns(Fields& record, std::vector<Given>& answers, Account& account) const {
    if (dataset_.variant.starts_with("argilla")) {
      record.take("prompt");  // it repeats the first question
      return take_history(answers);
    }
    const bool is_trls = dataset_.type == Type::pretokenized;
    const bool is_named = dataset_.field_messages != DatasetConfig().field_messages;
    const std::string usual = is_trls ? "prompt" : first_present(record.record(), {"messages", "prompt"});
    const std::string key = is_named ? dataset_.field_messages : usual;
    if (!is_trls) {
      for (Given& answer : answers) {
        if (!answer.value.is_array() || answer.value.size() < 2) continue;
        account.remark(fmt::format("Only the last turn of `{}` is taken as the answer", answer.key));
        answer.value = Json(answer.value.back());
      }
    }
    Json* field =
        is_trls ? record.take(key) : &record.take_required(key, "Set field_messages to the key of its prompt.");
    Json prompt = field != nullptr ? unpacked(std::move(*field), dataset_.message_field_role) : Json();
    if (is_trls && !prompt.is_array()) {
      if (Json shared = take_shared_turns(answers); !shared.empty()) return shared;
    }
    if (prompt.is_null())
      throw InputError("the record has no prompt, in `{}` or at the start of its answers. Add one.", key);
    return turns_of(std::move(prompt), "user");
  }

  // The prompt's turns are marked as untrained, so that the audit refuses only an answer that the template drops.
  Conversation conversation_of(Json beside, const Json& prompt, const Json& answer, Account& account) const {
    Json& turns = beside[dataset_.field_messages] = prompt;
    turns.insert(turns.end(), answer.begin(), answer.end());
    Fields fields(beside, account);
    Conversation conversation = read_conversation(fields, dataset_, *roles_, account);
    add_default_system(conversation, default_system_);
    if (answer.empty() || conversation.messages.size() <= answer.size() ||
        conversation.messages.back()["role"] != "assistant")
      throw InputError("it needs a prompt, and answers that end with the assistant's turn. Check the turns' roles.");
    if (conversation.messages[conversation.messages.size() - answer.size() - 1]["role"] == "assistant")
      throw InputError(
          "its prompt already ends with an answer. If the answers are whole conversations, use `type: "
          "chat_template.argilla_chat`.");
    if (!std::ranges::all_of(conversation.marks, &Marks::empty)) account.remark("`rl` leaves out the turns' marks");
    std::ranges::fill(conversation.marks, Marks());
    std::fill(conversation.marks.begin(), conversation.marks.end() - std::ssize(answer), Marks{.turn = false});
    return conversation;
  }

  // Axolotl renders an answer after a question of its own, so that it follows the prompt as the model will see that.
  std::string answer_alone(const Json& answer) const {
    const Json question = Json::array({{{"role", "user"}, {"content", "[[dummy_message]]"}}});
    const std::string start = template_->render(question, nullptr, true).text;
    const std::string whole = template_->render(Json::array({question[0], answer}), nullptr, false).text;
    const size_t edge = whole.starts_with(start) ? start.size() : whole.rfind(answer["content"].get<std::string>());
    const size_t shared = std::ranges::mismatch(start, whole).in1 - start.begin();
    const std::string text =
        whole.substr(edge == std::string::npos || answer["content"].get<std::string>().empty() ? shared : edge);
    return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  }

  JudgedTexts by_template(Fields& record, std::vector<Given>& answers, Account& account) const {
    if (!template_)
      throw InputError("it holds turns, and the model has no chat template. Set `chat_template: chatml`, or another.");
    const Json prompt = take_prompt_turns(record, answers, account);
    Json beside = Json::object();
    for (const std::string& key : {either(dataset_.field_system, "system"), dataset_.field_tools})
      if (Json* field = record.take(key)) beside[key] = std::move(*field);
    JudgedTexts result{.is_complete = dataset_.type == Type::pretokenized};
    for (Given& given : answers) {
      const Json answer = turns_of(std::move(given.value), "assistant");
      Conversation all = conversation_of(beside, prompt, answer, account);
      const Json& last = all.messages.back();
      note_if_empty(!holds_something(last["content"]) && !last.contains("tool_calls"), account);
      if (result.answers.empty())
        result.prompt =
            template_->render(Json(all.messages.begin(), all.messages.end() - std::ssize(answer)), all.tools, true)
                .text;
      const bool renders_whole = result.is_complete || dataset_.variant == "argilla";
      result.answers.push_back(
          {renders_whole ? template_->render(all.messages, all.tools, false).text : result.prompt + answer_alone(last),
           given.is_good});
      audit_conversation(std::move(all), dataset_, *roles_, *template_, account);
    }
    return result;
  }

  DatasetConfig dataset_;
  bool takes_single_answers_;
  std::string default_system_;
  Form prompt_form_{"prompt_format", either(dataset_.prompt.prompt_format, "{prompt}"), {"prompt", "system"}};
  Form chosen_form_{"chosen_format", either(dataset_.prompt.chosen_format, "{chosen}"), {"chosen"}};
  Form rejected_form_{"rejected_format", either(dataset_.prompt.rejected_format, "{rejected}"), {"rejected"}};
  Form completion_form_{"completion_format", either(dataset_.prompt.completion_format, "{completion}"), {"completion"}};
  std::optional<ChatFormat> template_;
  std::optional<Roles> roles_;
};

PreferenceFormat::PreferenceFormat(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder,
                                   const Tokenizer& tokenizer)
    : reader_(std::make_shared<const Reader>(dataset, data, model_folder, tokenizer)) {}

JudgedTexts PreferenceFormat::read(Fields& record, Account& account) const { return reader_->read(record, account); }

std::string PreferenceFormat::prompt_for(const std::string& question) const { return reader_->prompt_for(question); }

}  // namespace ballast
