// The keys that describe an adapter, and how the frozen weights beside it are stored.
#include <fmt/ranges.h>

#include "io/config/keys.h"

namespace ballast::config {
namespace {

using enum Role;

Binding module_patterns(ModulePatterns& patterns, const std::function<double(const Value&)>& read_number) {
  const auto read = [&patterns, read_number](const Value& value) {
    if (!value.is(Value::Kind::mapping)) reject(value, "a mapping like `{q_proj: 32}`");
    for (const Value& item : value.items)
      if (!item.is(Value::Kind::null)) patterns.emplace_back(item.key, read_number(item));
  };
  const auto write = [&patterns] {
    std::vector<std::string> entries;
    for (const auto& [pattern, value] : patterns) entries.push_back(write_string(pattern) + ": " + write_number(value));
    return entries.empty() ? "" : fmt::format("{{{}}}", fmt::join(entries, ", "));
  };
  return or_neutral({read, write, "mapping like `{q_proj: 32}`"});
}

Binding trained_tokens(std::map<std::string, std::vector<int64_t>>& tokens) {
  const auto ids_of = [&tokens](const std::string& module) { return listed_in(tokens[module], integer(0), ""); };
  const auto read = [ids_of](const Value& value) {
    if (!value.is(Value::Kind::mapping)) {
      ids_of("").read(value);
      return;
    }
    for (const Value& item : value.items)
      if (!is_neutral(item, "")) ids_of(item.key).read(item);
  };
  const auto write = [&tokens, ids_of] {
    if (tokens.contains("")) return ids_of("").write();
    std::vector<std::string> entries;
    entries.reserve(tokens.size());
    for (const auto& [module, ids] : tokens) entries.push_back(write_string(module) + ": " + ids_of(module).write());
    return entries.empty() ? "" : fmt::format("{{{}}}", fmt::join(entries, ", "));
  };
  return or_neutral({read, write, "list of ids, or mapping like `{embed_tokens: [7], lm_head: [7]}`"});
}

}  // namespace

void add_adapter_keys(Keys& keys, Draft& draft) {
  LoraConfig& lora = draft.lora;
  add(keys, "adapter", result, held_in(draft.adapter, choice<Adapter>({"lora", "qlora"})),
      "Without one, all the weights are trained. `qlora` is `lora` with `load_in_4bit`.");
  add(keys, "load_in_4bit", result, held_in(draft.load_in_4bit, flag()), "Frozen weights in NF4. Needs an adapter.");
  add(keys, "load_in_8bit", result, held_in(draft.load_in_8bit, flag()), "Frozen weights in int8. Needs an adapter.");
  add(keys, "quantize_moe_experts", no_effect, held_in(draft.quantize_moe_experts, flag()),
      "`load_in_4bit` and `load_in_8bit` always cover the experts. The notice says so if this is false.");
  add(keys, "lora_r", result, held_in(draft.lora_rank, integer(1, 1 << 20)), "The adapter's rank.");
  add(keys, "lora_alpha", result, held_in(draft.lora_alpha, number(positive)), "Its scale is alpha / rank.");
  add(keys, "lora_dropout", result, held_in(lora.dropout, number(below_one)), "Dropout on its input.");
  add(keys, "peft_use_rslora", result, held_in(lora.rank_stabilized, flag()), "Scales by alpha / sqrt(rank).");
  add(keys, "lora_target_linear", result, held_in(lora.target_linear, flag()),
      "Adapts every projection in the blocks.");
  add(keys, "lora_target_modules", result, listed_in(lora.target_modules, text(), ""),
      "The ends of module names, such as `q_proj`; a regular expression for whole names; or `all-linear`.");
  add(keys, "lora_target_parameters", result, listed_in(lora.target_parameters, text(), ""),
      "The ends of the names of experts' weights, such as `mlp.experts.gate_up_proj`. Not with `lora_dropout`.");
  add(keys, "lora_modules_to_save", result, listed_in(lora.saved_modules, text(), ""),
      "Modules that are trained whole: the embedding, the head or norms.");
  add(keys, "peft_use_dora", result, new_flag(lora.has_magnitudes),
      "DoRA: also trains the length of each row of an adapted matrix.");
  add(keys, "lora_rank_pattern", result,
      module_patterns(lora.rank_patterns,
                      [](const Value& it) { return static_cast<double>(read_integer(it, 1, 1 << 20)); }),
      "Another rank for the projections whose names end in a regular expression. The first that matches counts.");
  add(keys, "lora_alpha_pattern", result, module_patterns(lora.alpha_patterns, number(positive).read),
      "Another alpha, for projections that are chosen as in `lora_rank_pattern`.");
  add(keys, "peft_layers_to_transform", result, or_neutral(listed_in(lora.layers, integer(0), "")),
      "Adapts only these blocks, counted from 0.");
  add(keys, "peft_trainable_token_indices", result, trained_tokens(lora.trained_tokens),
      "Trains these tokens' rows of the embedding, and so of a tied head. A mapping may name an untied head too.");
  add(keys, "lora_model_dir", result, held_in(lora.start_from, folder_or_hub_name()),
      "An adapter to start from. It supplies the rank, alpha and targets that are unset.");
}

}  // namespace ballast::config
