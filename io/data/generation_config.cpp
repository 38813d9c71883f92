#include "io/data/generation_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/data/prepared.h"
#include "io/data/turn_ends.h"
#include "io/error.h"
#include "io/log.h"

namespace ballast {
namespace {

std::vector<int32_t> end_of_turn_tokens(const DatasetConfig& dataset, const DataConfig& data,
                                        const fs::path& model_folder, const Tokenizer& tokenizer) {
  std::vector<int32_t> ids;
  std::string within_answer;
  try {
    const ChatFormat format = format_for(dataset, data, model_folder, tokenizer);
    const TurnFinder finder(format, tokenizer);
    within_answer = text_after_reasoning(format);
    for (const std::string& closing : finder.closings()) {
      // An ordinary token would also stop an answer in the middle.
      const std::vector<Token> tokens = tokenizer.encode(closing, false);
      if (!tokens.empty() && tokenizer.is_added(tokens.back().id)) ids.push_back(tokens.back().id);
    }
  } catch (const InputError&) {
    ids.clear();  // the template refuses a made-up conversation, which only train_on_inputs lets pass
  }
  for (const int32_t id : eot_ids(data, tokenizer)) ids.push_back(id);
  // gpt-oss ends its reasoning with the token that ends earlier turns. Stopping there would leave out the answer.
  for (const Token& token : tokenizer.encode(within_answer, false)) std::erase(ids, token.id);
  return ids;
}

// Whether `eot_tokens` or `train_on_eot` has set the EOS token apart from the ends of turns, and it is trained.
bool trains_eos_apart(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder,
                      const Tokenizer& tokenizer) {
  if (dataset.train_on_eos == TrainOnEos::none) return false;
  if (data.eot_tokens.empty() && dataset.train_on_eot != TrainOnEos::none) return false;
  const ChatFormat format = format_for(dataset, data, model_folder, tokenizer);
  return format.may_write(format.eos_token());
}

std::vector<int32_t> stop_tokens(const DataConfig& data, const fs::path& model_folder, const Tokenizer& tokenizer) {
  std::vector<int32_t> ids;
  bool stops_at_eos = data.tokens.special.contains("eos_token");
  bool may_not_stop = false;
  for (const DatasetConfig& dataset : data.datasets) {
    stops_at_eos |= data.preference.has_value();
    if (!may_hold_conversations(dataset, data, model_folder)) {
      stops_at_eos |= dataset.type != DatasetConfig::Type::pretokenized;
      const bool is_chatml = dataset.type == DatasetConfig::Type::chatml;
      if (const auto ending = tokenizer.id_of(is_chatml ? "<|im_end|>" : "<|eot_id|>");
          ending && (is_chatml || dataset.type == DatasetConfig::Type::llama3))
        ids.push_back(*ending);
      continue;
    }
    stops_at_eos |= trains_eos_apart(dataset, data, model_folder, tokenizer);
    if (data.train_on_inputs || dataset.train_on_eot.value_or(dataset.train_on_eos) != TrainOnEos::none) {
      const std::vector<int32_t> closings = end_of_turn_tokens(dataset, data, model_folder, tokenizer);
      may_not_stop |= closings.empty();
      ids.insert(ids.end(), closings.begin(), closings.end());
    }
  }
  if (may_not_stop)
    log::warning("The chat template ends no turn with a token of its own, so generation may not stop there");
  if (const auto eos = tokenizer.id_of_named("eos_token"); eos && stops_at_eos) ids.push_back(*eos);
  return ids;
}

void follow_training(const DataConfig& data, const fs::path& model_folder, Json& settings) {
  const Tokenizer tokenizer = Tokenizer::of_model(model_folder, data.tokens);
  for (const std::string name : {"bos_token", "pad_token"})
    if (data.tokens.special.contains(name)) settings[name + "_id"] = *tokenizer.id_of_named(name);
  Json stops = settings.value("eos_token_id", Json());
  if (!stops.is_array()) stops = stops.is_null() ? Json::array() : Json::array({stops});
  for (const int32_t id : stop_tokens(data, model_folder, tokenizer)) {
    if (std::ranges::find(stops, Json(id)) != stops.end()) continue;
    stops.push_back(id);
    settings["eos_token_id"] = stops;
  }
}

}  // namespace

std::string generation_config(const DataConfig& data, const fs::path& model_folder) {
  const fs::path own = model_folder / "generation_config.json";
  const bool has_own = fs::exists(own);
  const Json original = has_own ? read_json_object(own) : Json::object();
  const Json model = read_json_object(model_folder / "config.json");
  Json result = original;
  if (!has_own)
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"})
      if (const Json id = model.value(key, Json()); !id.is_null()) result[key] = id;

  if (needs_tokenizer(data) || !data.tokens.special.empty()) follow_training(data, model_folder, result);
  if (result == original) return "";
  result.erase("_from_model_config");  // with it, transformers may prefer config.json's values
  return result.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace ballast
