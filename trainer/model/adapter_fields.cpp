#include "trainer/model/adapter_fields.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "io/error.h"
#include "io/regex.h"

namespace ballast {
namespace {

constexpr std::string_view merge_it = "Merge the adapter with PEFT, and train from the result";

constexpr std::string_view honoured =
    "peft_type task_type r lora_alpha lora_dropout use_rslora modules_to_save bias init_lora_weights target_modules "
    "exclude_modules layers_to_transform layers_pattern use_dora rank_pattern alpha_pattern trainable_token_indices";

// With experts, adopt_parameters reads this.
constexpr std::string_view for_experts = "target_parameters";

constexpr std::string_view harmless =
    // Where the adapter came from, and how it was trained and run there.
    "base_model_name_or_path revision peft_version auto_mapping inference_mode runtime_config merge_weights "
    "megatron_config megatron_core lora_dtype lorap_lr_ratio lorap_emb_lr "
    // These count only beside a field that is refused, or say how the matrices were first drawn.
    "qalora_group_size loftq_config corda_config eva_config";

// The other ways to start an adapter take its first product out of the base weights, or quantise them.
void check_start(const JsonSettings& saved) {
  const std::string key = "init_lora_weights";
  if (!saved.has(key) || saved.value(key).is_boolean()) return;
  std::string start = saved.text(key);
  std::ranges::transform(start, start.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (!is_among("gaussian eva orthogonal", start))
    saved.refuse(key, fmt::format("isn't supported: such an adapter belongs over other weights than the base model's "
                                  "own. {}; or have PEFT save it as plain LoRA, with "
                                  "path_initial_model_for_weight_conversion",
                                  merge_it));
}

// It is harmless where there is no bias for it to train.
void check_bias(const JsonSettings& saved, const Architecture& model, const std::set<std::string>& modules) {
  const std::string trained = saved.text("bias", "none");
  if (trained == "none") return;
  const auto has_trained_bias = [&](const std::string& module) { return trained == "all" || modules.contains(module); };
  if (!is_among("all lora_only", trained) ||
      std::ranges::any_of(model.modules(DeclaredTensor::Kind::projection_bias), has_trained_bias))
    saved.refuse("bias", fmt::format("isn't supported: an adapter can't train this model's biases. {}", merge_it));
}

// As in PEFT, a text is a pattern for the whole name, and a list has ends of names. Empty if there is no telling.
std::optional<bool> names(const JsonSettings& saved, const std::string& key, const std::string& module) {
  if (!saved.is_on(key) || saved.value(key) == "all-linear") return {};
  if (saved.value(key).is_string()) {
    try {
      return Regex(saved.text(key)).matches_whole(module);
    } catch (const std::invalid_argument&) {
      return {};  // Python's patterns have more forms, and PEFT saves the weights of just those modules that match
    }
  }
  return std::ranges::any_of(saved.texts(key),
                             [&](const std::string& end) { return module == end || module.ends_with("." + end); });
}

bool is_in_chosen_layer(const JsonSettings& saved, const Architecture& model, const std::string& module) {
  if (!saved.has("layers_to_transform") || !module.starts_with(model.blocks_module() + ".")) return true;
  const Json& layers = saved.value("layers_to_transform");
  const int64_t layer = std::stoll(module.substr(model.blocks_module().size() + 1));
  return layers.empty() || std::ranges::any_of(layers, [&](const Json& chosen) { return chosen == layer; });
}

// The weights decide which modules are adapted here. PEFT would drop those that the config doesn't choose.
void check_targets(const JsonSettings& saved, const Architecture& model, const std::set<std::string>& modules) {
  for (const std::string& module : modules) {
    const auto refuse = [&](const std::string& key) {
      saved.refuse(key, fmt::format("leaves out {}, which the adapter's weights have. Save the adapter again", module));
    };
    if (names(saved, "target_modules", module) == false) refuse("target_modules");
    if (names(saved, "exclude_modules", module) == true) refuse("exclude_modules");
    if (!is_in_chosen_layer(saved, model, module)) refuse("layers_to_transform");
  }
}

}  // namespace

void refuse_lora_variants(const JsonSettings& saved, const Architecture& model) {
  if (saved.text("peft_type", "LORA") != "LORA") saved.refuse("peft_type", "isn't supported: only LORA is");
  for (const char* key : {"use_qalora", "fan_in_fan_out", "lora_bias", "layer_replication", "alora_invocation_tokens",
                          "target_parameters", "arrow_config", "ensure_weight_tying"})
    if (saved.is_on(key) && (model.mixtures() == 0 || !is_among(for_experts, key)))
      saved.refuse(key, fmt::format("isn't supported. {}", merge_it));
}

void check_adapter_fields(const JsonSettings& saved, const Architecture& model, const std::set<std::string>& modules) {
  for (const std::string& key : saved.keys())
    if (saved.is_on(key) && !is_among(honoured, key) && (model.mixtures() == 0 || !is_among(for_experts, key)) &&
        !is_among(harmless, key))
      saved.refuse(key, fmt::format("isn't supported. {}; or remove the field, if it doesn't change what the adapter "
                                    "computes",
                                    merge_it));
  if (is_among("SEQ_CLS TOKEN_CLS QUESTION_ANS", saved.text("task_type", "CAUSAL_LM")))
    saved.refuse("task_type", "is for another head than a language model's. Use an adapter for CAUSAL_LM");
  check_start(saved);
  check_bias(saved, model, modules);
  check_targets(saved, model, modules);
}

}  // namespace ballast
