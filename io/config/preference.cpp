// The keys of preference training, and the rules between them. Each writes nothing while it is unset.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "io/config/reading.h"

namespace ballast::config {
namespace {

using Loss = PreferenceConfig::Loss;
using Type = DatasetConfig::Type;

// Drops a setting that the objective doesn't read, and names it in the notice.
template <typename Setting>
void keep_if(bool applies, Setting& setting, std::string_view key, Reading& reading) {
  if (applies || setting == Setting()) return;
  reading.without_effect.push_back(fmt::format("{} (it isn't for this run's objective)", key));
  setting = {};
}

// Older releases of Axolotl had keys of their own for two of the losses.
void resolve_dpo_terms(const Draft& draft, PreferenceConfig& it, Reading& reading) {
  if (it.losses.empty()) it.losses = {Loss::sigmoid};
  if (it.loss_weights.empty()) it.loss_weights.assign(it.losses.size(), 1);
  if (it.loss_weights.size() != it.losses.size())
    reading.refuse("dpo_loss_weights", fmt::format("has {} weights for {} losses. Give one for each of dpo_loss_type.",
                                                   it.loss_weights.size(), it.losses.size()));
  if (draft.dpo_norm_loss) {
    if (std::ranges::count(it.losses, Loss::sigmoid) == 0)
      reading.refuse("dpo_norm_loss", "is for the `sigmoid` loss, which dpo_loss_type lacks. Remove one of the two.");
    std::ranges::replace(it.losses, Loss::sigmoid, Loss::sigmoid_norm);
  }
  if (draft.rpo_alpha > 0.0) {
    it.losses.push_back(Loss::sft);
    it.loss_weights.push_back(*draft.rpo_alpha);
  }
}

void check_dataset(const DatasetConfig& set, bool has_preferences, const std::string& item, Reading& reading) {
  const PromptFormat& own = set.prompt;
  const PromptFormat supervised{own.system_prompt, own.system_format, own.field_system, own.field_instruction,
                                own.field_input,   own.field_output,  own.format,       own.no_input_format};
  if (!has_preferences) {
    if (!set.variant.empty() || own != supervised)
      reading.refuse(item + "type", "is for preference data. Add `rl: dpo`, or another objective.");
    for (const char* key : {"field_chosen", "field_rejected"})
      if (reading.has(item + key)) reading.refuse(item + key, "is for preference data. Add `rl: dpo`, or remove it.");
    return;
  }
  constexpr std::array suitable{Type::pretokenized, Type::chat_template, Type::custom, Type::chatml, Type::llama3};
  if (std::ranges::count(suitable, set.type) == 0 || supervised != PromptFormat{.field_system = own.field_system})
    reading.refuse(item + "type",
                   "is for supervised data. With `rl`, use `chat_template.default`, another type of "
                   "docs/preferences.md, or none for TRL's records.");
  const DatasetConfig usual;
  for (const auto& [key, is_set] : {std::pair("roles_to_train", set.roles_to_train != usual.roles_to_train),
                                    {"train_on_eos", set.train_on_eos != usual.train_on_eos},
                                    {"train_on_eot", set.train_on_eot.has_value()},
                                    {"turns_to_train", set.trains_last_turn},
                                    {"message_field_training", !set.message_field_training.empty()},
                                    {"message_field_training_detail", !set.message_field_training_detail.empty()}})
    if (is_set) reading.without_effect.push_back(fmt::format("{}{} (`rl` scores the whole of each answer)", item, key));
}

}  // namespace

void add_preference_keys(Keys& keys, Draft& draft) {
  PreferenceConfig& it = draft.config.preference;
  const auto add_number = [&](std::string_view name, std::optional<double>& member, Range range,
                              std::string_view note) {
    add(keys, name, Role::result, or_neutral(held_in(member, number(range))), note);
  };
  add(keys, "rl", Role::result,
      or_neutral(held_in(draft.config.data.preference, choice<Preference>({"dpo", "ipo", "orpo", "simpo", "kto"}))),
      "Trains on [preferences](preferences.md).");
  add_number("rl_beta dpo_beta", it.beta, positive, "The objective's beta, which is 0.1 if it is unset.");
  add_number("orpo_alpha", draft.orpo_alpha, positive, "The weight of ORPO's odds ratio, unless `rl_beta` gives that.");
  const auto losses =
      choice<Loss>({"sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "apo_zero", "apo_down", "sft"});
  add(keys, "dpo_loss_type", Role::result, or_neutral(listed_in(it.losses, losses, "")),
      "The terms of DPO's loss, by TRL's names. The default is `sigmoid`.");
  add(keys, "dpo_loss_weights", Role::result, or_neutral(listed_in(it.loss_weights, number(not_negative), "")),
      "Their weights, which are 1 by default.");
  add_number("dpo_label_smoothing", it.label_smoothing, {0, 0.5 - 1e-12, "from 0 to below 0.5"},
             "The chance that a pair is the wrong way round, for `sigmoid`, `sigmoid_norm` and `robust`.");
  add_number("rpo_alpha", draft.rpo_alpha, not_negative, "Adds the term `sft`, with this weight.");
  add(keys, "dpo_norm_loss", Role::result, new_flag(draft.dpo_norm_loss), "Turns `sigmoid` into `sigmoid_norm`.");
  add_number("simpo_gamma", it.simpo_gamma, not_negative, "SimPO's target margin, which is 0.5 if it is unset.");
  add_number("cpo_alpha", it.cpo_alpha, not_negative,
             "The weight of SimPO's supervised term, which is 1 if it is unset.");
  add_number("kto_desirable_weight", it.desirable_weight, positive, "KTO's weight for good answers, or else 1.");
  add_number("kto_undesirable_weight", it.undesirable_weight, positive, "KTO's weight for bad answers, or else 1.");
}

void resolve_preference(Draft& draft, Reading& reading) {
  using enum Preference;
  if (reading.wrong.contains("rl")) return;
  Config& config = draft.config;
  PreferenceConfig& it = config.preference;
  const std::optional<Preference> kind = config.data.preference;
  keep_if(kind.has_value(), it.beta, "rl_beta", reading);
  keep_if(kind && !it.beta, draft.orpo_alpha, "orpo_alpha", reading);
  if (draft.orpo_alpha) it.beta = draft.orpo_alpha;
  keep_if(kind == dpo, it.losses, "dpo_loss_type", reading);
  keep_if(kind == dpo, it.loss_weights, "dpo_loss_weights", reading);
  keep_if(kind == dpo, draft.rpo_alpha, "rpo_alpha", reading);
  keep_if(kind == dpo, draft.dpo_norm_loss, "dpo_norm_loss", reading);
  if (kind == dpo) resolve_dpo_terms(draft, it, reading);
  const auto is_smoothed = [](Loss loss) {
    return loss == Loss::sigmoid || loss == Loss::sigmoid_norm || loss == Loss::robust;
  };
  keep_if(std::ranges::any_of(it.losses, is_smoothed), it.label_smoothing, "dpo_label_smoothing", reading);
  keep_if(kind == simpo, it.simpo_gamma, "simpo_gamma", reading);
  keep_if(kind == simpo, it.cpo_alpha, "cpo_alpha", reading);
  keep_if(kind == kto, it.desirable_weight, "kto_desirable_weight", reading);
  keep_if(kind == kto, it.undesirable_weight, "kto_undesirable_weight", reading);
  keep_if(!kind, config.data.train_on_inputs, "train_on_inputs", reading);
  if (kind && config.lora && config.lora->dropout > 0)
    reading.without_effect.emplace_back("lora_dropout (preference training has no dropout, as in TRL)");
  for (const auto& [name, sets] :
       {std::pair("datasets", &config.data.datasets), {"test_datasets", &config.data.test_datasets}})
    for (size_t index = 0; index < sets->size(); ++index)
      check_dataset((*sets)[index], kind.has_value(), fmt::format("{}.{}.", name, index), reading);
}

}  // namespace ballast::config
