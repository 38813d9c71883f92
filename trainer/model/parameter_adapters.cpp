#include "trainer/model/parameter_adapters.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>

#include "io/error.h"
#include "trainer/model/adapter.h"
#include "trainer/model/adapter_variants.h"
#include "trainer/model/file_layouts.h"

namespace ballast {
namespace {

using Kind = DeclaredTensor::Kind;

// A parameter, and the modules that it was before transformers 5 fused them.
struct Candidate {
  struct Older {
    std::string first, last;  // the first expert's and another's
  };

  const DeclaredTensor* tensor;
  std::vector<Older> older;
  std::string stored_router;  // what the files call a router's module
};

std::string without_ending(const std::string& name) { return name.substr(0, name.rfind('.')); }

std::vector<Candidate> candidates_of(const Architecture& model) {
  std::vector<Candidate> all;
  const FileLayout& older_layout = model.design().file_layouts.back();
  for (const Declared& part : model.parts()) {
    for (const DeclaredTensor& tensor : part.tensors) {
      if ((tensor.kind != Kind::router && tensor.kind != Kind::experts) || tensor.group.number > 0) continue;
      Candidate& it = all.emplace_back(&tensor);
      if (tensor.kind == Kind::router) {
        it.older = {{tensor.module(), tensor.module()}};
        it.stored_router = without_ending(stored_parts(older_layout, tensor).front().name);
      }
      if (tensor.kind == Kind::router || !model.design().has_older_targets) continue;
      DeclaredTensor two = tensor;  // a first expert and another stand for all
      two.shape[0] = 2;
      const std::vector<StoredPart> parts = stored_parts(older_layout, two);
      for (size_t index = 0; index < parts.size() / 2; ++index)
        it.older.push_back({without_ending(parts[index].name), without_ending(parts[index + parts.size() / 2].name)});
    }
  }
  return all;
}

bool is_named(const std::string& parameter, const std::string& target) {
  return ("." + parameter).ends_with("." + target);
}

// The adapters of experts and routers have the config's scale, and its rank but for the doubled one.
int64_t rank_multiple(const JsonSettings& saved, const std::string& name, int64_t most) {
  const double rank = by_pattern(saved, "rank_pattern", name, saved.positive("r"));
  const double multiple = rank / saved.positive("r");
  const double alpha =
      saved.positive("lora_alpha") * (saved.flag("use_rslora", false) ? std::sqrt(multiple) : multiple);
  const std::string remedy =
      fmt::format("isn't supported for {}. Merge the adapter with PEFT, and train from the result", name);
  if (multiple != 1 && multiple != static_cast<double>(most)) saved.refuse("rank_pattern", remedy);
  if (std::abs(by_pattern(saved, "alpha_pattern", name, saved.positive("lora_alpha")) / alpha - 1) > 1e-9)
    saved.refuse("alpha_pattern", remedy);
  return static_cast<int64_t>(multiple);
}

void add_named_as_modules(const Architecture& model, const Config& config, const std::vector<Candidate>& candidates,
                          std::map<std::string, int64_t>& ranks) {
  const LoraConfig& lora = *config.lora;
  std::vector<ModuleMatcher> matchers;
  matchers.reserve(lora.target_modules.size());
  for (const std::string& target : lora.target_modules) matchers.push_back(matcher_of(model, target));
  const auto is_target = [&](const std::string& module) {
    return std::ranges::any_of(matchers, [&](const ModuleMatcher& matches) { return matches(module); });
  };
  for (const auto& [tensor, older, stored_router] : candidates) {
    int64_t named = !stored_router.empty() && is_target(stored_router) ? 2 : 0;
    for (const auto& [first, last] : older) named += (is_target(first) ? 1 : 0) + (is_target(last) ? 1 : 0);
    if (named == 0) continue;
    if (named < 2 * std::ssize(older))
      throw InputError(
          "{}: lora_target_modules names only a part of {}, which holds {} of every expert and is adapted whole. "
          "Name all of those, or none.",
          text_of(config.file), tensor->name,
          older.size() > 1 ? "the gate and the up projection" : "the down projection");
    ranks[tensor->name] = lora.rank * std::ssize(older);
  }
}

}  // namespace

std::map<std::string, int64_t> adapted_parameters(const Architecture& model, const Config& config) {
  if (!config.lora) return {};
  const LoraConfig& lora = *config.lora;
  const std::vector<Candidate> candidates = candidates_of(model);
  std::map<std::string, int64_t> ranks;
  for (const std::string& target : lora.target_parameters) {
    const auto matches = [&](const Candidate& it) { return is_named(it.tensor->name, target); };
    if (std::ranges::none_of(candidates, matches))
      throw InputError("{}: lora_target_parameters: \"{}\" isn't a parameter of this model's experts or routers. {}",
                       text_of(config.file), target,
                       candidates.empty()
                           ? "It has none, so use lora_target_modules."
                           : fmt::format("Give the end of a name such as {}.", candidates.back().tensor->name));
    for (const Candidate& it : candidates | std::views::filter(matches)) ranks[it.tensor->name] = lora.rank;
  }
  if (!candidates.empty()) add_named_as_modules(model, config, candidates, ranks);
  std::erase_if(ranks, [&](const auto& entry) { return !is_in_adapted_layer(model, config, entry.first); });
  if (!ranks.empty() && lora.dropout > 0)
    throw InputError("{}: lora_dropout must be 0 with an adapter on {}, or PEFT can't load the result. Remove it.",
                     text_of(config.file), ranks.begin()->first);
  return ranks;
}

bool names_parameter(const Architecture& model, const std::string& target) {
  const ModuleMatcher matches = matcher_of(model, target);
  return std::ranges::any_of(candidates_of(model), [&](const Candidate& it) {
    return std::ranges::any_of(it.older, matches, &Candidate::Older::first) ||
           (!it.stored_router.empty() && matches(it.stored_router));
  });
}

std::string own_module_of(const std::string& parameter) {
  return parameter.ends_with(".weight") ? without_ending(parameter) : parameter;
}

std::string peft_module_of(const std::string& parameter, const std::vector<std::string>& all_adapted) {
  const std::string module = without_ending(parameter);
  const bool is_inner =
      parameter.ends_with(".gate_up_proj") && std::ranges::count(all_adapted, module + ".down_proj") > 0;
  return is_inner ? module + ".base_layer" : module;
}

std::vector<std::string> adopt_parameters(Config& config, const Architecture& model, const JsonSettings& saved,
                                          const WeightFiles& weights) {
  if (model.mixtures() == 0) return {};
  LoraConfig theirs{.rank = saved.size("r")};
  std::vector<std::string> names;
  const std::vector<std::string> targets = saved.texts("target_parameters");
  for (const auto& [tensor, older, stored_router] : candidates_of(model)) {
    if (std::ranges::none_of(targets, [&](const std::string& target) { return is_named(tensor->name, target); }))
      continue;
    const std::string version = saved.text("peft_version", "");
    if (tensor->kind == Kind::experts && !tensor->is_transposed && version.starts_with("0.") &&
        std::strtol(&version[2], nullptr, 10) < 19)
      saved.refuse("peft_version",
                   "is from before 0.19, which exchanged the experts' A and B. Merge the adapter with that release, "
                   "and train from the result");
    names.push_back(tensor->name);
    if (rank_multiple(saved, tensor->name, std::max<int64_t>(1, std::ssize(older))) == 1) {
      theirs.target_parameters.push_back(tensor->name);
      continue;
    }
    for (const Candidate::Older& it : older) {
      std::string pattern = it.first;
      theirs.target_modules.push_back(pattern.replace(pattern.rfind(".0."), 3, ".[0-9]+."));
    }
  }
  LoraConfig& lora = *config.lora;
  Config asking = config;
  asking.lora->rank = theirs.rank;
  const auto asked = adapted_parameters(model, asking);
  const bool asks = lora.target_linear || !lora.target_modules.empty() || !lora.target_parameters.empty();
  if (asks && asked != adapted_parameters(model, {.file = config.file, .lora = theirs}))
    saved.refuse("target_parameters", fmt::format("disagrees with the targets in {}. Remove those to use the adapter's",
                                                  text_of(config.file)));
  lora.target_parameters = theirs.target_parameters;
  lora.target_modules.insert(lora.target_modules.end(), theirs.target_modules.begin(), theirs.target_modules.end());

  std::vector<std::string> tensors;
  for (const std::string& name : names)
    for (const char half : {'A', 'B'})
      weights.shape(tensors.emplace_back(lora_tensor(peft_module_of(name, names), half)));
  return tensors;
}

void ExpertsB::read(const WeightFiles& weights, const std::string& name, const Shape& own_shape, int64_t first,
                    std::span<float> into) {
  const std::scoped_lock lock(reading_);
  if (name != name_) {
    stored_.resize(element_count(own_shape));
    weights.read(name, 0, std::as_writable_bytes(std::span(stored_)), NumberType::fp32);
    name_ = name;
  }
  const int64_t experts = own_shape[0];
  const int64_t each = own_shape[1] * own_shape[2];
  for (int64_t at = first; float& value : into) {
    value = stored_[at % each * experts + at / each];
    ++at;
  }
}

}  // namespace ballast
