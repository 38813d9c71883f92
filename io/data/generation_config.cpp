#include "io/data/generation_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/data/turns.h"
#include "io/error.h"
#include "io/log.h"

namespace ballast {
namespace {

std::vector<int32_t> end_of_turn_tokens(const DataConfig& data, const fs::path& model_folder) {
  const auto trains_them = [&](const DatasetConfig& dataset) {
    return dataset.type == DatasetConfig::Type::chat_template &&
           (data.train_on_inputs || dataset.train_on_eos != TrainOnEos::none);
  };
  if (std::ranges::none_of(data.datasets, trains_them)) return {};
  const Tokenizer tokenizer = Tokenizer::of_model(model_folder);
  std::vector<int32_t> ids;
  try {
    const TurnFinder finder(ChatFormat(model_folder, data.chat_template_jinja), tokenizer);
    for (const std::string& closing : finder.closings()) {
      // An ordinary token would also stop an answer in the middle.
      const std::vector<Token> tokens = tokenizer.encode(closing, false);
      if (!tokens.empty() && tokenizer.is_added(tokens.back().id)) ids.push_back(tokens.back().id);
    }
  } catch (const InputError&) {
    ids.clear();  // the template refuses a made-up conversation, which only train_on_inputs lets pass
  }
  if (ids.empty())
    log::warning("The chat template ends no turn with a token of its own, so generation may not stop there");
  return ids;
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

  Json stops = result.value("eos_token_id", Json());
  if (!stops.is_array()) stops = stops.is_null() ? Json::array() : Json::array({stops});
  for (const int32_t id : end_of_turn_tokens(data, model_folder)) {
    if (std::ranges::find(stops, Json(id)) != stops.end()) continue;
    stops.push_back(id);
    result["eos_token_id"] = stops;
    result.erase("_from_model_config");  // with it, transformers may prefer config.json's values
  }
  return result == original ? "" : result.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace ballast
