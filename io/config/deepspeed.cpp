#include "io/config/deepspeed.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "io/error.h"

namespace ballast::config {
namespace {

using enum Role;

constexpr Range not_negative{0, 1e30, "of at least 0"};

void add_honoured_keys(Keys& keys, DeepSpeed& it) {
  const auto whole = [](Auto<int64_t>& member, int64_t lowest) { return held_in(member, integer(lowest), "auto"); };
  const auto real = [](Auto<double>& member) { return held_in(member, number(not_negative), "auto"); };
  const auto offload = choice<DeepSpeed::Offload>({"none", "cpu", "nvme"});
  add(keys, "train_batch_size", honoured, whole(it.global_batch_size, 1), "`global_batch_size`.");
  add(keys, "train_micro_batch_size_per_gpu", honoured, whole(it.micro_batch_size, 1), "`micro_batch_size`.");
  add(keys, "gradient_accumulation_steps", honoured, whole(it.gradient_accumulation_steps, 1),
      "`gradient_accumulation_steps`.");
  add(keys, "gradient_clipping", honoured, real(it.gradient_clipping), "`max_grad_norm`.");
  add(keys, "fp16.enabled", honoured, held_in(it.fp16, flag(), "auto"), "`fp16`.");
  add(keys, "bf16.enabled bfloat16.enabled", honoured, held_in(it.bf16, flag(), "auto"), "`bf16`.");
  add(keys, "zero_optimization.stage", honoured, held_in(it.stage, integer(0, 3), "auto"),
      "3 is `sharding: full`. The others train the same, under `sharding: auto`.");
  add(keys, "zero_optimization.offload_optimizer.device", honoured, held_in(it.offload_optimizer, offload),
      "`cpu` is `offload.optimizer: cpu`. The others leave it to the plan.");
  add(keys, "zero_optimization.offload_param.device", honoured, held_in(it.offload_parameters, offload),
      "`cpu` is `offload.parameters: cpu`. The others leave it to the plan.");
  add(keys, "zero_optimization.offload_optimizer.nvme_path", honoured, held_in(it.optimizer_folder, text()),
      "With `device: nvme`, it is `offload.folder`. The plan then puts on that disk what doesn't fit in memory.");
  add(keys, "zero_optimization.offload_param.nvme_path", honoured, held_in(it.parameters_folder, text()),
      "With `device: nvme`, it is `offload.folder`, unless the optimizer's `nvme_path` is set.");
  add(keys, "optimizer.type", honoured,
      held_in(it.optimizer, choice_by_index({"adamw adam fusedadam cpuadam deepspeedcpuadam"})),
      "`optimizer: adamw_torch`.");
  add(keys, "optimizer.params.lr", honoured, real(it.learning_rate), "`learning_rate`.");
  add(keys, "optimizer.params.betas", honoured,
      listed_in(it.betas, number({0, 1 - 1e-12, "from 0 to below 1"}), "auto"), "`adam_beta1` and `adam_beta2`.");
  add(keys, "optimizer.params.eps", honoured, real(it.epsilon), "`adam_epsilon`.");
  add(keys, "optimizer.params.weight_decay", honoured, real(it.weight_decay),
      "`weight_decay`, which spares biases and norms.");
  add(keys, "scheduler.type", honoured,
      held_in(it.scheduler, choice<DeepSpeed::Scheduler>({"warmuplr", "warmupdecaylr"})),
      "`lr_scheduler`: `constant_with_warmup`, or `linear`.");
  add(keys, "scheduler.params.warmup_type", honoured,
      held_in(it.warmup_type, choice<OptimizerConfig::Warmup>({"linear", "log"})), "`warmup_type`; log if absent.");
  add(keys, "scheduler.params.warmup_min_lr", honoured, real(it.warmup_min_lr), "`warmup_min_lr`.");
  add(keys, "scheduler.params.warmup_max_lr", honoured, real(it.warmup_max_lr), "`learning_rate`.");
  add(keys, "scheduler.params.warmup_num_steps", honoured, whole(it.warmup_steps, 0),
      "`warmup_steps`; 1000 if absent.");
  add(keys, "scheduler.params.total_num_steps", honoured, whole(it.total_steps, 1), "`max_steps`.");
}

// The settings of one DeepSpeed config, on their way into the YAML's keys.
class Folding {
 public:
  Folding(const Reading& own, Draft& draft, Reading& yaml) : own_(own), yaml_(yaml), keys_(key_table(draft)) {}

  // Of a setting that affects the result.
  void require(std::string_view from, std::string_view to, const std::string& value) {
    const Key& key = *std::ranges::find(keys_, to, &Key::name);
    const std::string before = key.binding.write();
    if (yaml_.wrong.contains(to)) return;
    const bool was_given = yaml_.has(to) && before != "auto";
    try {
      key.binding.read({Value::Kind::scalar, own_.place_of(from), value});
    } catch (const BadValue& error) {
      yaml_.problems.add(own_.place_of(from), fmt::format("{}: {}", from, error.what()));
    }
    if (was_given && key.binding.write() != before) disagree(from, value, to, before);
    yaml_.given.insert_or_assign(std::string(to), was_given ? yaml_.place_of(to) : own_.place_of(from));
  }

  template <typename T>
  void require_if_set(std::string_view from, std::string_view to, const std::optional<T>& value) {
    if (value) require(from, to, fmt::format("{}", *value));
  }

  void disagree(std::string_view from, std::string_view meaning, std::string_view to, std::string_view value) {
    yaml_.problems.add(own_.place_of(from),
                       fmt::format("{}: means `{}: {}`, but {} has `{}: {}`. Make them agree, or remove one.",
                                   shown(from), to, meaning, yaml_.place_of(to).text(), to, value));
  }

  // Of one that affects only memory and speed, where the YAML has the last word.
  void suggest(std::string_view from, std::string_view to, const std::string& value) {
    if (!yaml_.has(to)) {
      require(from, to, value);
    } else if (std::ranges::find(keys_, to, &Key::name)->binding.write() != value) {
      yaml_.without_effect.push_back(fmt::format("DeepSpeed's {} ({} is set)", from, to));
    }
  }

  std::map<std::string, std::string, std::less<>> spelt;  // values that aren't the YAML's in other words

 private:
  std::string shown(std::string_view from) const {
    const auto found = spelt.find(from);
    return found == spelt.end() ? std::string(from) : fmt::format("{} {}", from, found->second);
  }

  const Reading& own_;
  Reading& yaml_;
  Keys keys_;
};

void fold_precision(const DeepSpeed& it, Draft& draft, Folding& folding) {
  const bool has_bf16 = draft.bf16 == true || draft.bfloat16 == true;
  const bool has_fp16 = !has_bf16 && (draft.fp16 || draft.float16 == true);
  if (it.fp16 == true && (has_bf16 || it.bf16 == true)) {
    folding.disagree("fp16.enabled", "false", "bf16", "true");
  } else if (it.bf16 == true && has_fp16) {
    folding.disagree("bf16.enabled", "false", "fp16", "true");
  } else {
    folding.require_if_set("fp16.enabled", "fp16", has_bf16 ? std::nullopt : it.fp16);
    folding.require_if_set("bf16.enabled", "bf16", it.bf16);
  }
}

void fold_optimizer(const DeepSpeed& it, const Reading& own, Reading& yaml, Folding& folding) {
  folding.spelt["optimizer.type"] = "AdamW";
  if (it.optimizer) folding.require("optimizer.type", "optimizer", "adamw_torch");
  folding.require_if_set("optimizer.params.lr", "learning_rate", it.learning_rate);
  folding.require_if_set("optimizer.params.eps", "adam_epsilon", it.epsilon);
  folding.require_if_set("optimizer.params.weight_decay", "weight_decay", it.weight_decay);
  if (it.betas.size() == 2) {
    folding.require_if_set("optimizer.params.betas", "adam_beta1", std::optional(it.betas[0]));
    folding.require_if_set("optimizer.params.betas", "adam_beta2", std::optional(it.betas[1]));
  } else if (!it.betas.empty()) {
    yaml.problems.add(own.place_of("optimizer.params.betas"), "optimizer.params.betas: must be two numbers, or auto.");
  }
}

void fold_scheduler(const DeepSpeed& it, const Reading& own, Folding& folding) {
  if (!it.scheduler) return;
  const bool decays = it.scheduler == DeepSpeed::Scheduler::warmup_decay;
  folding.spelt["scheduler.type"] = decays ? "WarmupDecayLR" : "WarmupLR";
  folding.require("scheduler.type", "lr_scheduler", decays ? "linear" : "constant_with_warmup");
  folding.require("scheduler.params.warmup_type", "warmup_type",
                  it.warmup_type == OptimizerConfig::Warmup::deepspeed_linear ? "deepspeed_linear" : "deepspeed_log");
  folding.require_if_set("scheduler.params.warmup_min_lr", "warmup_min_lr", it.warmup_min_lr);
  folding.require_if_set("scheduler.params.warmup_max_lr", "learning_rate", it.warmup_max_lr);
  const std::string_view steps = "scheduler.params.warmup_num_steps";
  folding.require_if_set(steps, "warmup_steps", own.has(steps) ? it.warmup_steps : 1000);
  if (decays) folding.require_if_set("scheduler.params.total_num_steps", "max_steps", it.total_steps);
}

void fold_memory(const DeepSpeed& it, const Config& config, Reading& yaml, Folding& folding) {
  if (it.stage == 3) folding.suggest("zero_optimization.stage", "sharding", "full");
  for (const auto& [section, to, device, folder] :
       {std::tuple("zero_optimization.offload_optimizer.", "offload.optimizer", it.offload_optimizer,
                   it.optimizer_folder),
        std::tuple("zero_optimization.offload_param.", "offload.parameters", it.offload_parameters,
                   it.parameters_folder)}) {
    const std::string device_key = std::string(section) + "device";
    const std::string folder_key = std::string(section) + "nvme_path";
    if (device == DeepSpeed::Offload::cpu) folding.suggest(device_key, to, "cpu");
    const bool is_nvme = device == DeepSpeed::Offload::nvme;
    if (is_nvme && folder.empty()) {
      yaml.without_effect.push_back(fmt::format("DeepSpeed's {} (it has no nvme_path)", device_key));
    } else if (!is_nvme && !folder.empty()) {
      yaml.without_effect.push_back(fmt::format("DeepSpeed's {} (its device isn't nvme)", folder_key));
    } else if (is_nvme && folder != config.hardware.offload_folder) {
      folding.suggest(folder_key, "offload.folder", folder);
    }
  }
}

Value read_source(const Value& source, Reading& reading) {
  if (source.is(Value::Kind::mapping)) return source;
  const fs::path path = read_input_path(source, false);
  if (std::error_code missing; !fs::is_regular_file(path, missing))
    reject(source, "a DeepSpeed file that exists; or remove it, as Ballast shards by itself");
  std::string text = read_text(path, int64_t{1} << 20);
  std::ranges::replace(text, '\t', ' ');  // which is all that keeps JSON from being YAML
  Value root =
      parse_yaml(text, std::make_shared<const Origin>(Origin{text_of(path), source.place.layer()}), reading.problems);
  if (!root.is(Value::Kind::mapping)) reject(source, "a file that holds a JSON object");
  return root;
}

}  // namespace

Keys deepspeed_keys(DeepSpeed& settings) {
  Keys keys;
  add_honoured_keys(keys, settings);
  add_other_keys(keys, Scope::deepspeed);
  return keys;
}

void apply_deepspeed(const Value& source, Draft& draft, Reading& reading) {
  Value root;
  try {
    root = read_source(source, reading);
  } catch (const BadValue& error) {
    reading.refuse("deepspeed", error.what());
    return;
  } catch (const InputError& error) {
    reading.refuse("deepspeed", error.what());
    return;
  }
  DeepSpeed settings;
  Reading own{.file = root.place, .problems = std::move(reading.problems)};
  read_keys(root, deepspeed_keys(settings), own);
  reading.problems = std::move(own.problems);
  if (!own.without_effect.empty())
    reading.without_effect.push_back(fmt::format("DeepSpeed's {}", fmt::join(own.without_effect, ", ")));

  Folding folding(own, draft, reading);
  folding.require_if_set("train_batch_size", "global_batch_size", settings.global_batch_size);
  folding.require_if_set("train_micro_batch_size_per_gpu", "micro_batch_size", settings.micro_batch_size);
  folding.require_if_set("gradient_accumulation_steps", "gradient_accumulation_steps",
                         settings.gradient_accumulation_steps);
  folding.require_if_set("gradient_clipping", "max_grad_norm", settings.gradient_clipping);
  fold_precision(settings, draft, folding);
  fold_optimizer(settings, own, reading, folding);
  fold_scheduler(settings, own, folding);
  fold_memory(settings, draft.config, reading, folding);
}

}  // namespace ballast::config
