#include "trainer/model/adapter_variants.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "io/error.h"
#include "io/regex.h"
#include "trainer/model/adapter.h"
#include "trainer/model/parameter_adapters.h"

namespace ballast {
namespace {

Regex regex_for_end(const std::string& pattern) { return Regex(fmt::format("(.*\\.)?({})", pattern)); }

std::optional<int64_t> layer_of(const Architecture& model, const std::string& name) {
  const std::string start = model.blocks_module() + ".";
  return name.starts_with(start) ? std::optional<int64_t>(std::stoll(name.substr(start.size()))) : std::nullopt;
}

// By module, the value of the first pattern that matches.
std::map<std::string, double> matched(const Config& config, std::string_view key, const ModulePatterns& patterns,
                                      const std::set<std::string>& modules,
                                      const std::map<std::string, int64_t>& parameters) {
  std::map<std::string, double> values;
  for (const auto& [pattern, value] : patterns) {
    const auto matches = [regex = regex_for_end(pattern)](const std::string& name) {
      return regex.matches_whole(name);
    };
    for (const std::string& name : parameters | std::views::keys)
      if (matches(name))
        throw InputError("{}: {}: \"{}\" matches {}, but experts and routers keep lora_r and lora_alpha. Narrow it.",
                         text_of(config.file), key, pattern, name);
    if (std::ranges::none_of(modules, matches))
      throw InputError("{}: {}: \"{}\" matches the end of no adapted projection's name{}. Correct it, or remove it.",
                       text_of(config.file), key, pattern, modules.empty() ? "" : ", such as " + *modules.begin());
    for (const std::string& module : modules)
      if (matches(module)) values.try_emplace(module, value);
  }
  return values;
}

TrainedTokens tokens_in(const JsonSettings& saved) {
  const std::string key = "trainable_token_indices";
  TrainedTokens tokens;
  const auto add = [&](const std::string& module, const std::vector<double>& ids) {
    for (const double id : ids) tokens[module].push_back(static_cast<int64_t>(std::clamp(id, -1.0, 1e15)));
  };
  if (!saved.is_on(key)) return tokens;
  if (saved.value(key).is_array()) {
    add("", saved.numbers(key));
  } else {
    for (const std::string& module : saved.section(key).keys()) add(module, saved.section(key).numbers(module));
  }
  return tokens;
}

}  // namespace

double by_pattern(const JsonSettings& saved, const std::string& key, const std::string& name, double otherwise) {
  const JsonSettings patterns = saved.section(key);
  for (const std::string& pattern : patterns.keys()) {
    try {
      if (regex_for_end(pattern).matches_whole(name)) return patterns.positive(pattern);
    } catch (const std::invalid_argument&) {
      saved.refuse(key, "has a pattern that Ballast can't read. Give whole names in its place");
    }
  }
  return otherwise;
}

std::map<std::string, AdapterShape> adapter_shapes(const Architecture& model, const Config& config) {
  if (!config.lora) return {};
  const LoraConfig& lora = *config.lora;
  const std::set<std::string> modules = adapted_modules(model, config);
  const std::map<std::string, int64_t> parameters = adapted_parameters(model, config);
  if (lora.has_magnitudes && !parameters.empty())
    throw InputError(
        "{}: peft_use_dora can't go with an adapter on {}, as PEFT couldn't load the result. Remove one of the two.",
        text_of(config.file), parameters.begin()->first);
  std::map<std::string, AdapterShape> shapes;
  for (const std::string& module : modules) shapes[module] = {lora.rank, lora.alpha};
  for (const auto& [module, rank] : matched(config, "lora_rank_pattern", lora.rank_patterns, modules, parameters))
    shapes[module].rank = static_cast<int64_t>(rank);
  for (const auto& [module, alpha] : matched(config, "lora_alpha_pattern", lora.alpha_patterns, modules, parameters))
    shapes[module].alpha = alpha;
  if (!lora.layers.empty() && shapes.empty() && parameters.empty())
    throw InputError("{}: peft_layers_to_transform leaves none of the adapter's targets. Choose blocks that have them.",
                     text_of(config.file));
  return shapes;
}

bool is_in_adapted_layer(const Architecture& model, const Config& config, const std::string& name) {
  const std::vector<int64_t>& layers = config.lora->layers;
  if (layers.empty()) return true;
  const int64_t last = layer_of(model, model.parts()[model.layers()].tensors.front().name).value();
  if (std::ranges::max(layers) > last)
    throw InputError("{}: peft_layers_to_transform has {}, and the model's blocks are 0 to {}. Choose from those.",
                     text_of(config.file), std::ranges::max(layers), last);
  return std::ranges::count(layers, layer_of(model, name).value_or(-1)) > 0;
}

TrainedTokens trained_tokens(const Architecture& model, const Config& config) {
  if (!config.lora) return {};
  const auto refuse = [&](const std::string& problem) {
    throw InputError("{}: peft_trainable_token_indices {}.", text_of(config.file), problem);
  };
  const std::string embedding = model.embedding_module();
  const bool is_tied = model.design().tied_embeddings;
  TrainedTokens tokens;
  for (const auto& [name, ids] : config.lora->trained_tokens) {
    const bool is_head = name == "lm_head" || name == model.head_module();
    if (!is_head && !name.empty() && !("." + embedding).ends_with("." + name))
      refuse(
          fmt::format("names {}, which is neither {} nor {}. Name one of those", name, embedding, model.head_module()));
    if (std::ranges::min(ids) < 0 || std::ranges::max(ids) >= model.vocab_size())
      refuse(fmt::format("has an id outside the model's, which are 0 to {}. A new token needs `tokens` too",
                         model.vocab_size() - 1));
    if (std::set(ids.begin(), ids.end()).size() < ids.size()) refuse("has an id twice. List each once");
    const std::string& module = is_head && !is_tied ? model.head_module() : embedding;
    if (tokens.try_emplace(module, ids).first->second != ids)
      refuse("gives the embedding and the head other ids, and this model ties them. Give one list");
    const std::set<std::string> saved = saved_modules(model, config);
    if (saved.contains(module) || (is_tied && saved.contains(model.head_module())))
      refuse("can't go with a `lora_modules_to_save` that trains the same table whole. Remove one of the two");
  }
  return tokens;
}

bool trains_row(const Architecture& model, const Config& config, const std::string& module, int64_t id) {
  TrainedTokens tokens = trained_tokens(model, config);
  return std::ranges::count(tokens[model.design().tied_embeddings ? model.embedding_module() : module], id) > 0 ||
         trains_table(model, config, module);
}

std::string magnitudes_tensor(const std::string& module) { return saved_tensor(module + ".lora_magnitude_vector"); }

std::string token_rows_tensor(const std::string& module) {
  return saved_tensor(module + ".token_adapter.trainable_tokens_delta");
}

void adopt_variants(Config& config, const Architecture& model, const JsonSettings& saved) {
  LoraConfig& lora = *config.lora;
  const auto disagree = [&](std::string_view ours, const std::string& key) {
    saved.refuse(key,
                 fmt::format("disagrees with {0} in {1}. Remove {0} to use the adapter's", ours, text_of(config.file)));
  };
  if (lora.has_magnitudes && !saved.flag("use_dora", false)) disagree("peft_use_dora", "use_dora");
  lora.has_magnitudes = saved.flag("use_dora", false);

  ModulePatterns ranks;
  ModulePatterns alphas;
  for (const auto& [module, asked] : adapter_shapes(model, config)) {
    const double rank = by_pattern(saved, "rank_pattern", module, static_cast<double>(lora.rank));
    const double alpha = by_pattern(saved, "alpha_pattern", module, lora.alpha);
    if (!lora.rank_patterns.empty() && rank != static_cast<double>(asked.rank))
      disagree("lora_rank_pattern", "rank_pattern");
    if (!lora.alpha_patterns.empty() && alpha != asked.alpha) disagree("lora_alpha_pattern", "alpha_pattern");
    if (rank != std::floor(rank) || rank > 1 << 20) saved.refuse("rank_pattern", "must hold whole ranks");
    if (rank != static_cast<double>(lora.rank)) ranks.emplace_back(module, rank);
    if (alpha != lora.alpha) alphas.emplace_back(module, alpha);
  }
  lora.rank_patterns = std::move(ranks);
  lora.alpha_patterns = std::move(alphas);

  const Config theirs{.file = config.file, .lora = LoraConfig{.trained_tokens = tokens_in(saved)}};
  if (lora.trained_tokens.empty()) lora.trained_tokens = theirs.lora->trained_tokens;
  if (!std::ranges::includes(trained_tokens(model, config), trained_tokens(model, theirs)))
    disagree("peft_trainable_token_indices", "trainable_token_indices");
}

}  // namespace ballast
