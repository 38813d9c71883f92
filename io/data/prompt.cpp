#include "io/data/prompt.h"

#include <nlohmann/json.hpp>

#include "io/data/chat_format.h"
#include "io/data/conversation.h"
#include "io/data/encoder.h"
#include "io/data/preference_format.h"
#include "io/error.h"

namespace ballast {
namespace {

std::string question_in(const ChatFormat& format, const std::string& text, const std::string& system) {
  Json messages = Json::array({{{"role", "user"}, {"content", text}}});
  if (!system.empty()) messages.insert(messages.begin(), Json{{"role", "system"}, {"content", system}});
  try {
    return format.render(messages, nullptr, true).text;
  } catch (const InputError&) {
    return format.render(messages, Json::array(), true).text;  // some templates loop over the tools without asking
  }
}

}  // namespace

std::vector<int32_t> prompt_ids(const std::string& text, bool raw, const DataConfig& data, const fs::path& model_folder,
                                const Tokenizer& tokenizer, int64_t vocab_size) {
  using Type = DatasetConfig::Type;
  const DatasetConfig& dataset = data.datasets.at(0);
  // Tokens made elsewhere were most likely made with the model's own template.
  const bool is_tokens = dataset.type == Type::pretokenized;
  if (!raw && (may_hold_conversations(dataset, data, model_folder) || (is_tokens && has_chat_template(model_folder)))) {
    const ChatFormat format = format_for(dataset, data, model_folder, tokenizer);
    return ids_of(tokenizer.encode(question_in(format, text, data.default_system_message), false), tokenizer,
                  vocab_size);
  }
  if (raw || is_tokens || dataset.type == Type::completion)
    return ids_of(tokenizer.encode(text, true), tokenizer, vocab_size);
  if (data.preference) {
    const std::string prompt = PreferenceFormat(dataset, data, model_folder, tokenizer).prompt_for(text);
    return ids_of(tokenizer.encode(prompt, true), tokenizer, vocab_size);
  }

  // A record with an empty response is its prompt alone.
  const PromptFormat& own = dataset.prompt;
  Json record;
  record[own.field_instruction.empty() ? "instruction" : own.field_instruction] = text;
  const char* usual_output = dataset.type == Type::dolly ? "response" : "output";
  record[own.field_output.empty() ? usual_output : own.field_output] = "";
  return instruction_encoder(dataset, data, tokenizer, vocab_size)(record).ids;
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
