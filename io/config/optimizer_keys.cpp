// The keys of the optimizer and of the learning rate's schedule.
#include <fmt/format.h>

#include <algorithm>

#include "io/config/keys.h"

namespace ballast::config {
namespace {

using enum Role;
using Phases = OptimizerConfig::Phases;

// Since transformers 5, a fraction is a share of all the steps.
Binding warmup_length(Draft& draft) {
  const Codec<double> codec = count_or_share();
  std::optional<int64_t>& steps = draft.config.optimizer.warmup_steps;
  const auto read = [&draft, &steps, codec](const Value& value) {
    const double length = codec.read(value);
    steps = static_cast<int64_t>(length);
    draft.warmup_share = length < 1 ? length : 0;
  };
  const auto write = [&draft, &steps, codec] {
    if (draft.warmup_share > 0) return codec.write(draft.warmup_share);
    return steps ? std::to_string(*steps) : "";
  };
  return {read, write, codec.form};
}

std::map<std::string, Binding> arguments_of(Phases& phases) {
  const auto curves = choice<Phases::Curve>({"linear", "cosine", "1-sqrt"});
  return {{"num_decay_steps", held_in(phases.decay_steps, integer(0))},
          {"num_stable_steps", held_in(phases.stable_steps, integer(0))},
          {"warmup_type", held_in(phases.warmup, curves)},
          {"decay_type", held_in(phases.decay, curves)},
          {"min_lr_ratio", held_in(phases.min_lr_ratio, number(share))}};
}

Binding schedule_arguments(std::optional<Phases>& phases) {
  const auto read = [&phases](const Value& value) {
    if (std::ranges::count(value.items, "num_decay_steps", &Value::key) == 0)
      reject(value, "the arguments of `warmup_stable_decay`, such as `{num_decay_steps: 100}`");
    const std::map<std::string, Binding> arguments = arguments_of(phases.emplace());
    for (const Value& item : value.items) {
      if (item.is(Value::Kind::null) || (item.key == "num_cycles" && number_of(item.text) == 0.5)) continue;
      if (!arguments.contains(item.key))
        throw BadValue(fmt::format(
            "`{:.60}` is not one of num_decay_steps, num_stable_steps, warmup_type, decay_type and min_lr_ratio.",
            item.key));
      arguments.at(item.key).read(item);
    }
  };
  const auto write = [&phases] {
    std::string text;
    if (!phases) return text;
    for (const auto& [name, binding] : arguments_of(*phases))
      if (!binding.write().empty()) text += fmt::format("{}{}: {}", text.empty() ? "{" : ", ", name, binding.write());
    return text + "}";
  };
  return or_neutral({read, write, "mapping"});
}

}  // namespace

void add_optimizer_keys(Keys& keys, Draft& draft) {
  OptimizerConfig& optimizer = draft.config.optimizer;
  const auto kinds = choice<OptimizerConfig::Kind>(
      {"adamw_torch adamw adamw_torch_fused adamw_hf adamw_apex_fused adamw_torch_xla paged_adamw_32bit",
       "adamw_bnb_8bit adamw_8bit paged_adamw_8bit adamw_torch_8bit", "adafactor", "adamw_torch_4bit"});
  const auto schedules = choice<OptimizerConfig::Schedule>(
      {"constant", "constant_with_warmup", "linear", "cosine", "warmup_stable_decay"});
  add(keys, "optimizer", result, held_in(optimizer.kind, kinds),
      "AdamW's other names, fused, paged and 8-bit, are accepted too.");
  add(keys, "learning_rate", result, held_in(optimizer.learning_rate, number(not_negative)), "Required to train.");
  add(keys, "embedding_lr", result, or_neutral(held_in(optimizer.embedding_lr, number(positive)), "false 0"),
      "The rate of the embedding, the head and `lora_modules_to_save`, which then have no weight decay.");
  add(keys, "embedding_lr_scale", result,
      or_neutral(held_in(optimizer.embedding_lr_scale, number(positive)), "false 0"),
      "`embedding_lr`, as a multiple of `learning_rate`.");
  add(keys, "loraplus_lr_ratio", result, or_neutral(held_in(optimizer.loraplus_lr_ratio, number(positive))),
      "LoRA+: multiplies the rate of the adapter's B matrices, and of any vectors that are trained.");
  add(keys, "adam_beta1", result, held_in(optimizer.beta1, number(below_one)), "Decay of AdamW's first moment.");
  add(keys, "adam_beta2", result, held_in(optimizer.beta2, number(below_one)), "Decay of its second moment.");
  add(keys, "adam_epsilon", result, held_in(optimizer.epsilon, number(positive)), "Added to its denominator.");
  add(keys, "weight_decay", result, held_in(optimizer.weight_decay, number(not_negative)), "Decoupled, as in AdamW.");
  add(keys, "max_grad_norm", result, held_in(optimizer.max_grad_norm, number(not_negative)), "0 doesn't clip.");
  add(keys, "lr_scheduler", result, held_in(optimizer.schedule, schedules), "`constant` has no warm-up.");
  add(keys, "cosine_min_lr_ratio", result, held_in(optimizer.cosine_min_lr_ratio, number(share)),
      "Where `cosine` ends, as a share of the learning rate.");
  add(keys, "cosine_constant_lr_ratio", result,
      or_neutral(held_in(optimizer.cosine_constant_lr_ratio, number(share)), "false 0"),
      "The share of the steps after which `cosine` has reached that rate, and stays there.");
  add(keys, "lr_scheduler_kwargs", result, schedule_arguments(optimizer.phases),
      "For `warmup_stable_decay`: `num_decay_steps`, and optionally `num_stable_steps`, `min_lr_ratio`, and a "
      "`warmup_type` or `decay_type` of `linear`, `cosine` or `1-sqrt`.");
  add(keys, "warmup_steps", result, warmup_length(draft),
      "The length of the warm-up. A share is taken for `warmup_ratio`.");
  add(keys, "warmup_ratio", result, held_in(optimizer.warmup_ratio, number(share)), "Or its share of all the steps.");
  add(keys, "warmup_type", result,
      held_in(optimizer.warmup_type, choice<OptimizerConfig::Warmup>({"deepspeed_linear", "deepspeed_log"})),
      "Follows DeepSpeed's WarmupLR, with `constant_with_warmup`, or WarmupDecayLR, with `linear`.");
  add(keys, "warmup_min_lr", result, held_in(optimizer.warmup_min_lr, number(not_negative)), "Where those two start.");
}

}  // namespace ballast::config
