#include "trainer/model/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "io/error.h"
#include "io/log.h"
#include "io/regex.h"
#include "io/weights/safetensors.h"
#include "io/weights/weight_formats.h"
#include "trainer/model/adapter_fields.h"
#include "trainer/model/adapter_variants.h"
#include "trainer/model/parameter_adapters.h"

namespace ballast {
namespace {

std::string last_part(const std::string& module) { return module.substr(module.rfind('.') + 1); }

using Kind = DeclaredTensor::Kind;

std::set<std::string> all_projections(const Architecture& model) {
  const std::vector<std::string> modules = model.modules(Kind::projection);
  return {modules.begin(), modules.end()};
}

// The last parts of the projections' names, each once.
std::vector<std::string> kinds_of_projection(const Architecture& model) {
  std::vector<std::string> kinds;
  for (const std::string& module : model.modules(Kind::projection))
    if (std::ranges::count(kinds, last_part(module)) == 0) kinds.push_back(last_part(module));
  return kinds;
}

// Newer releases of PEFT match only whole parts of a name, so their "norm" is the last norm alone.
void narrow_saved_modules(Config& theirs, const Architecture& model, const WeightFiles& weights) {
  const std::set<std::string> by_suffix = saved_modules(model, theirs);
  const auto is_stored = [&](const std::string& module) { return weights.contains(saved_tensor(module + ".weight")); };
  if (std::ranges::all_of(by_suffix, is_stored)) return;
  std::vector<std::string> narrow;
  for (const std::string& name : theirs.lora->saved_modules)
    std::ranges::copy_if(by_suffix, std::back_inserter(narrow), matcher_of(model, name));
  theirs.lora->saved_modules = narrow;
}

std::set<std::string> modules_in(const fs::path& file, const Architecture& model, const std::set<std::string>& whole,
                                 const std::vector<std::string>& of_parameters, const JsonSettings& saved) {
  const std::vector<std::string> names = WeightFiles::of_file(file).names();
  std::set<std::string> unexplained(names.begin(), names.end());
  for (const std::string& name : of_parameters) unexplained.erase(name);
  for (const std::string& module : whole) {
    unexplained.erase(saved_tensor(module + ".bias"));
    if (unexplained.erase(saved_tensor(module + ".weight")) == 0)
      throw InputError("{}: lacks {}, which is among its modules_to_save. Save the adapter again.", text_of(file),
                       module);
  }
  for (const std::string& module : model.modules(Kind::table))
    if (saved.is_on("trainable_token_indices")) unexplained.erase(token_rows_tensor(module));
  for (const std::string& module : all_projections(model))
    if (saved.flag("use_dora", false)) unexplained.erase(magnitudes_tensor(module));
  std::set<std::string> modules;
  for (const std::string& module : all_projections(model))
    if (unexplained.erase(lora_tensor(module, 'A')) + unexplained.erase(lora_tensor(module, 'B')) > 0)
      modules.insert(module);
  if (!unexplained.empty() && unexplained.begin()->find(".experts.") != std::string::npos)
    throw InputError(
        "{}: {} isn't among the adapter's target_parameters. If transformers 4 trained it, load it with "
        "today's PEFT and transformers, which convert it, and save it again.",
        text_of(file), *unexplained.begin());
  if (!unexplained.empty())
    throw InputError(
        "{}: {} isn't a LoRA matrix of one of this model's projections. Check that base_model is the adapter's own; "
        "adapters that train biases, or LoRA on the embedding or the head, aren't supported.",
        text_of(file), *unexplained.begin());
  if (modules.empty() && of_parameters.empty())
    throw InputError("{}: holds no tensors. Save the adapter again.", text_of(file));
  return modules;
}

}  // namespace

ModuleMatcher matcher_of(const Architecture& model, const std::string& target) {
  if (is_module_name(target))
    return [target](const std::string& module) { return module == target || module.ends_with("." + target); };
  return [&model, regex = Regex(target)](const std::string& module) {
    return regex.matches_whole(module) || regex.matches_whole(model.other_name(module));
  };
}

std::string lora_tensor(const std::string& module, char half) {
  return fmt::format("base_model.model.{}.lora_{}.weight", module, half);
}

std::string saved_tensor(const std::string& name) { return "base_model.model." + name; }

std::set<std::string> saved_modules(const Architecture& model, const Config& config) {
  if (!config.lora) return {};
  const std::vector<std::string> norms = model.modules(Kind::norm);
  std::vector<std::string> candidates = model.modules(Kind::table);
  candidates.insert(candidates.end(), norms.begin(), norms.end());
  std::set<std::string> modules;
  for (const std::string& name : config.lora->saved_modules) {
    // Any suffix counts here, as in PEFT 0.18, so "norm" means all the norms.
    const auto is_named = [&](const std::string& module) { return module.ends_with(name); };
    if (std::ranges::none_of(candidates, is_named) || std::ranges::any_of(all_projections(model), is_named))
      throw InputError(
          "{}: lora_modules_to_save: \"{}\" isn't this model's embedding, head or one of its norms. Choose from {}, "
          "{}, {} and {}, or remove `adapter` to train all the weights.",
          text_of(config.file), name, last_part(model.embedding_module()), model.head_module(),
          last_part(norms.front()), norms.back());
    std::ranges::copy_if(candidates, std::inserter(modules, modules.end()), is_named);
  }
  return modules;
}

std::set<std::string> adapted_modules(const Architecture& model, const Config& config) {
  if (!config.lora) return {};
  const std::set<std::string> candidates = all_projections(model);
  std::set<std::string> modules = config.lora->target_linear ? candidates : std::set<std::string>();
  for (const std::string& target : config.lora->target_modules) {
    const auto matches = matcher_of(model, target);
    if (std::ranges::none_of(candidates, matches) && !names_parameter(model, target))
      throw InputError(
          "{}: lora_target_modules: \"{}\" isn't a projection in this model's blocks, such as {}. Choose from {}.",
          text_of(config.file), target, *candidates.begin(), fmt::join(kinds_of_projection(model), ", "));
    if (std::ranges::any_of(model.modules(Kind::table), matches))
      throw InputError(
          "{}: lora_target_modules: \"{}\" also matches the embedding or the head, which can't have LoRA. "
          "Narrow it, and use `lora_modules_to_save` to train those.",
          text_of(config.file), target);
    std::ranges::copy_if(candidates, std::inserter(modules, modules.end()), matches);
  }
  std::erase_if(modules, [&](const std::string& module) { return !is_in_adapted_layer(model, config, module); });
  return modules;
}

std::vector<std::string> peft_targets(const Architecture& model, const std::set<std::string>& modules) {
  std::vector<std::string> targets;
  const std::vector<std::string> all = model.modules(Kind::projection);
  for (const std::string& kind : kinds_of_projection(model)) {
    std::vector<std::string> adapted;
    std::ranges::copy_if(all, std::back_inserter(adapted), matcher_of(model, kind));
    const auto left_out = std::erase_if(adapted, [&](const std::string& module) { return !modules.contains(module); });
    if (left_out == 0 && model.design().other_models.empty() && model.mixtures() == 0) adapted = {kind};
    targets.insert(targets.end(), adapted.begin(), adapted.end());
  }
  return targets;
}

std::vector<std::string> peft_saved_modules(const Architecture& model, const Config& config) {
  if (model.design().other_models.empty()) return config.lora->saved_modules;
  const std::set<std::string> modules = saved_modules(model, config);
  return {modules.begin(), modules.end()};
}

void choose_head_name(const std::vector<std::string>& saved_modules, Architecture& model) {
  if (std::ranges::count(saved_modules, "lm_head") > 0) model.use_other_head_name();
}

fs::path adapter_weights_file(const fs::path& adapter_folder) {
  // A link whose target is gone counts, so that the error names it.
  for (const WeightFormat& format : weight_formats)
    if (std::error_code ignored; fs::exists(fs::symlink_status(adapter_folder / format.adapter_file, ignored)))
      return adapter_folder / format.adapter_file;
  throw InputError("{} has neither adapter_model.safetensors nor adapter_model.bin. Give an adapter that PEFT saved.",
                   text_of(adapter_folder));
}

void check_adapter(const Architecture& model, const fs::path& adapter_folder) {
  const WeightFiles weights = WeightFiles::of_file(adapter_weights_file(adapter_folder));
  std::set<std::string> modules = all_projections(model);
  std::erase_if(modules, [&](const std::string& module) { return !weights.contains(lora_tensor(module, 'A')); });
  check_adapter_fields(JsonSettings(adapter_folder / "adapter_config.json"), model, modules);
}

bool trains_table(const Architecture& model, const Config& config, const std::string& module) {
  if (config.lora) return saved_modules(model, config).contains(module);
  const std::string name = (model.design().tied_embeddings ? model.embedding_module() : module) + ".weight";
  return config.unfrozen_parameters.empty() ||
         std::ranges::any_of(config.unfrozen_parameters, [&](const std::string& pattern) {
           return Regex(unfreezing_regex(pattern)).matches_start(name);
         });
}

std::string setting_to_train_rows(const Architecture& model, const Config& config) {
  if (!config.lora)
    return fmt::format("unfrozen_parameters: [..., {}, {}]", model.embedding_module(), model.head_module());
  return fmt::format("lora_modules_to_save: [{}, lm_head]", last_part(model.embedding_module()));
}

void adopt_adapter(Config& config, Architecture& model, const fs::path& adapter_folder) {
  const JsonSettings saved(adapter_folder / "adapter_config.json");
  refuse_lora_variants(saved, model);
  if (config.data.rules != Rules::first_release) check_adapter(model, adapter_folder);

  LoraConfig& lora = *config.lora;
  const auto disagree = [&](const std::string& ours, const std::string& key) {
    saved.refuse(key,
                 fmt::format("disagrees with {0} in {1}. Remove {0} to use the adapter's", ours, text_of(config.file)));
  };
  if (lora.rank != 0 && lora.rank != saved.size("r")) disagree("lora_r", "r");
  if (lora.alpha != 0 && lora.alpha != saved.positive("lora_alpha")) disagree("lora_alpha", "lora_alpha");
  if (lora.rank_stabilized && !saved.flag("use_rslora", false)) disagree("peft_use_rslora", "use_rslora");
  Config theirs{.file = adapter_folder / "adapter_config.json",
                .lora = LoraConfig{.saved_modules = saved.texts("modules_to_save")}};
  choose_head_name(theirs.lora->saved_modules, model);
  narrow_saved_modules(theirs, model, WeightFiles::of_file(adapter_weights_file(adapter_folder)));
  const std::set<std::string> whole = saved_modules(model, theirs);
  if (lora.saved_modules.empty()) lora.saved_modules = theirs.lora->saved_modules;
  if (!std::ranges::includes(saved_modules(model, config), whole)) disagree("lora_modules_to_save", "modules_to_save");
  const std::set<std::string> asked = adapted_modules(model, config);
  const auto given = std::ssize(lora.target_modules);
  const fs::path file = adapter_weights_file(adapter_folder);
  const std::set<std::string> modules =
      modules_in(file, model, whole, adopt_parameters(config, model, saved, WeightFiles::of_file(file)), saved);
  if (!asked.empty() && asked != modules)
    disagree(lora.target_linear ? "lora_target_linear" : "lora_target_modules", "target_modules");

  lora.rank = saved.size("r");
  lora.alpha = saved.positive("lora_alpha");
  lora.rank_stabilized = saved.flag("use_rslora", false);
  // The targets that adopt_parameters has added stay.
  lora.target_modules.erase(lora.target_modules.begin(), lora.target_modules.begin() + given);
  std::ranges::copy(peft_targets(model, modules), std::back_inserter(lora.target_modules));
  if (!lora.layers.empty() && adapted_modules(model, config) != modules)
    disagree("peft_layers_to_transform", "target_modules");
  adopt_variants(config, model, saved);
  if (lora.dropout == 0 && !config.data.preference && saved.is_on("lora_dropout")) {
    lora.dropout = saved.positive("lora_dropout");
    if (lora.dropout >= 1) saved.refuse("lora_dropout", "must be below 1");
    log::info("Using the adapter's own dropout, {}", lora.dropout);
  }
}

}  // namespace ballast
