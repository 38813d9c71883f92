#include "trainer/model/adapter_notices.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/data/chat_format.h"
#include "io/data/conversation.h"
#include "io/error.h"
#include "io/log.h"
#include "io/tokenizer/tokenizer.h"

namespace ballast {
namespace {

void report_lost_tokens(const Config& config, const fs::path& adapter, const Tokenizer& theirs, const Tokenizer& ours) {
  std::vector<std::string> lost;
  constexpr size_t most_shown = 10;
  for (int32_t id = 0; id < theirs.size() && lost.size() < most_shown; ++id) {
    if (!theirs.is_added(id)) continue;
    const std::string token = theirs.decode(std::span(&id, 1));
    if (theirs.id_of(token) == id && !ours.id_of(token)) lost.push_back(fmt::format("{:?}", token));
  }
  if (lost.empty()) return;
  log::warning(
      "{}: the adapter in {} was trained with added tokens that this run lacks, such as {}. To keep them, give this "
      "config the adapter's `tokens` and `special_tokens`.",
      text_of(config.file), text_of(adapter), fmt::join(lost, ", "));
}

// Two texts of one template may differ in their layout, so what they render is compared.
bool render_alike(const ChatFormat& one, const ChatFormat& other) {
  const Json turns = Json::parse(R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])");
  try {
    return one.render(turns, nullptr, false).text == other.render(turns, nullptr, false).text;
  } catch (const InputError&) {
    return true;  // the template insists on another kind of conversation
  }
}

void report_other_template(const Config& config, const ModelSources& sources, const Tokenizer& theirs,
                           const Tokenizer& ours) {
  if (!has_chat_template(sources.adapter)) return;
  const auto differs = [&](const DatasetConfig& dataset) {
    if (!may_hold_conversations(dataset, config.data, sources.model)) return false;
    return !render_alike(ChatFormat(sources.adapter, {}, theirs),
                         ChatFormat(sources.model, template_for(dataset, config.data, sources.model), ours));
  };
  if (std::ranges::none_of(config.data.datasets, differs)) return;
  log::warning(
      "{}: the adapter in {} was saved with another chat template than this run uses. To keep it, name it in "
      "chat_template or chat_template_jinja.",
      text_of(config.file), text_of(sources.adapter));
}

}  // namespace

void give_adapter_notices(const Config& config, const ModelSources& sources) {
  if (sources.adapter.empty() && fs::exists(sources.model / "adapter_config.json")) {
    log::warning(
        "{}: base_model holds an adapter beside its weights, which this run leaves out. To start from it, name the "
        "folder in lora_model_dir too.",
        text_of(config.file));
  }
  if (sources.adapter.empty() || !needs_tokenizer(config.data) || !fs::exists(sources.adapter / "tokenizer.json"))
    return;
  const Tokenizer ours = Tokenizer::of_model(sources.model, config.data.tokens);
  try {
    const Tokenizer theirs = Tokenizer::of_model(sources.adapter);
    report_lost_tokens(config, sources.adapter, theirs, ours);
    report_other_template(config, sources, theirs, ours);
  } catch (const InputError& error) {
    log::warning("The adapter's tokens and chat template can't be compared with this run's: {}", error.what());
  }
}

}  // namespace ballast
