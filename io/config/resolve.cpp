// The rules that span several keys.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "io/config/deepspeed.h"
#include "io/regex.h"

namespace ballast::config {
namespace {

constexpr double default_save_steps = 500;  // transformers'

// Of two keys that contradict each other, whether the first stands. The later layer wins; within one, it is a problem.
bool prevails(Reading& reading, std::string_view key, std::string_view rival,
              std::string_view remedy = "Keep one of them.") {
  const Place& place = reading.place_of(rival);
  const Layer layer = reading.place_of(key).layer();
  if (layer == place.layer()) reading.refuse(key, fmt::format("contradicts {} at {}. {}", rival, place.text(), remedy));
  return layer >= place.layer();
}

void require(Reading& reading, std::string_view key, std::string_view remedy) {
  if (!reading.has(key)) reading.refuse(key, fmt::format("is missing. {}", remedy));
}

void note_no_effect(Reading& reading, std::string_view keys, std::string_view reason) {
  std::string names;
  for (const std::string_view key : words_of(keys)) {
    if (reading.has(key)) names += fmt::format("{}{}", names.empty() ? "" : " and ", key);
  }
  if (!names.empty()) reading.without_effect.push_back(fmt::format("{} ({})", names, reason));
}

Auto<Precision> precision_of(const Draft& draft, Reading& reading) {
  struct Request {
    bool made;
    std::string_view key;
    Precision precision;
  };
  // Within a layer the first request wins, as in Axolotl.
  std::optional<Request> chosen;
  for (const Request& request :
       {Request{draft.bf16 == true, "bf16", Precision::bf16},
        Request{draft.bfloat16 == true, "bfloat16", Precision::bf16}, Request{draft.fp16, "fp16", Precision::fp16},
        Request{draft.float16 == true, "float16", Precision::fp16},
        Request{draft.float32 == true, "float32", Precision::fp32}}) {
    if (!request.made) continue;
    if (!chosen || reading.place_of(request.key).layer() > reading.place_of(chosen->key).layer()) {
      chosen = request;
    } else if (request.precision != chosen->precision) {
      note_no_effect(reading, request.key, fmt::format("{} is true", chosen->key));
    }
  }
  if (chosen) return chosen->precision;
  return draft.bf16 == false ? Auto<Precision>(Precision::fp32) : std::nullopt;
}

Quantization quantization_of(const Draft& draft, Reading& reading) {
  const bool qlora = draft.adapter == Adapter::qlora;
  bool nf4 = qlora || draft.load_in_4bit;
  const std::string_view nf4_key = qlora ? "adapter" : "load_in_4bit";
  constexpr std::string_view remedy = "`qlora` means 4 bits; for other weights use `adapter: lora`.";
  if (nf4 && draft.load_in_8bit) {
    nf4 = !prevails(reading, "load_in_8bit", nf4_key, qlora ? remedy : "Keep one of them.");
  } else if (qlora && !draft.load_in_4bit && reading.has("load_in_4bit") && !reading.wrong.contains("load_in_4bit")) {
    nf4 = !prevails(reading, "load_in_4bit", "adapter", remedy);
  }
  if (!nf4 && !draft.load_in_8bit) return Quantization::none;
  if (!reading.has("adapter")) {
    reading.refuse(nf4 ? "load_in_4bit" : "load_in_8bit",
                   "quantised weights cannot be trained. Add `adapter: lora`, or remove this key.");
  }
  if (draft.quantize_moe_experts == false) {
    reading.without_effect.emplace_back(
        "quantize_moe_experts (it is false, but any experts are quantised with the other projections)");
  }
  return nf4 ? Quantization::nf4 : Quantization::int8;
}

void check_regex(const std::string& source, const std::string& shown, std::string_view key, Reading& reading) {
  try {
    const Regex checked(source);
  } catch (const std::invalid_argument& error) {
    reading.refuse(key, fmt::format("`{:.80}` isn't a regular expression: {}. Correct it.", shown, error.what()));
  }
}

// Under PEFT every name starts with base_model, so in Axolotl a pattern that starts with another word matches nothing.
// Its examples have such patterns beside an adapter, to keep a vision tower frozen, as it is here anyway.
bool misses_adapted_model(const std::string& pattern) {
  return Regex(R"(\^?(?!base_model)\w[^|]*)").matches_whole(pattern);
}

void resolve_unfrozen(Config& config, Reading& reading) {
  constexpr std::string_view key = "unfrozen_parameters";
  if (config.unfrozen_parameters.empty()) return;
  if (config.lora && std::ranges::all_of(config.unfrozen_parameters, misses_adapted_model)) {
    note_no_effect(reading, key, "the adapter and `lora_modules_to_save` decide what is trained");
    config.unfrozen_parameters.clear();
  } else if (config.lora) {
    reading.refuse(key, "is for training without an adapter. Remove one of the two, or use `lora_modules_to_save`.");
  }
  const Regex rows(R"(.+\[[0-9]*(:[0-9]*)?\])");
  for (const std::string& pattern : config.unfrozen_parameters) {
    if (rows.matches_whole(pattern)) {
      reading.refuse(key, fmt::format("`{:.80}` ends in a range of rows, which isn't supported. Remove the range, to "
                                      "train the whole tensor.",
                                      pattern));
    } else {
      check_regex(unfreezing_regex(pattern), pattern, key, reading);
    }
  }
}

std::optional<LoraConfig> lora_of(const Draft& draft, Reading& reading) {
  if (!reading.has("adapter")) {
    constexpr std::string_view problem = "needs an adapter. Add `adapter: lora`.";
    if (reading.has("lora_model_dir")) reading.refuse("lora_model_dir", problem);
    if (!draft.lora.target_parameters.empty()) reading.refuse("lora_target_parameters", problem);
    if (draft.lora_rank || draft.lora_alpha || draft.lora != LoraConfig{}) {
      reading.without_effect.emplace_back("the LoRA settings (without `adapter`, all the weights are trained)");
    }
    return std::nullopt;
  }
  LoraConfig lora = draft.lora;
  lora.rank = draft.lora_rank.value_or(0);
  lora.alpha = draft.lora_alpha.value_or(0);
  if (std::erase(lora.target_modules, "all-linear") > 0) lora.target_linear = true;
  for (const std::string& target : lora.target_modules) check_regex(target, target, "lora_target_modules", reading);
  for (const auto& [key, patterns] :
       {std::pair("lora_rank_pattern", &lora.rank_patterns), {"lora_alpha_pattern", &lora.alpha_patterns}})
    for (const auto& [pattern, value] : *patterns) check_regex(pattern, pattern, key, reading);
  if (!std::ranges::all_of(lora.saved_modules, is_module_name)) {
    reading.refuse("lora_modules_to_save", "takes names, not patterns. List them like `[embed_tokens, lm_head]`.");
  }
  if (!lora.target_parameters.empty() && lora.dropout > 0) {
    reading.refuse("lora_dropout",
                   "must be 0 with `lora_target_parameters`, or peft can't load the adapter. Remove it.");
  }
  if (!draft.adapter || reading.has("lora_model_dir")) return lora;
  require(reading, "lora_r", "An adapter needs its rank, such as `lora_r: 16`.");
  require(reading, "lora_alpha", "An adapter needs its scale, such as `lora_alpha: 32`.");
  const bool reported = reading.wrong.contains("lora_target_linear") || reading.wrong.contains("lora_target_modules") ||
                        reading.wrong.contains("lora_target_parameters");
  if (!lora.target_linear && lora.target_modules.empty() && lora.target_parameters.empty() && !reported) {
    reading.refuse("adapter", "has no targets. Add `lora_target_linear: true`, or list `lora_target_modules`.");
  }
  return lora;
}

struct IntervalNames {
  std::string_view steps;
  std::string_view per_epoch;
  std::string_view strategy;
};

Interval interval_of(IntervalKeys keys, IntervalNames names, std::optional<double> default_steps, Reading& reading) {
  if (keys.steps == 0.0) keys.steps.reset();
  if (keys.per_epoch == 0) keys.per_epoch.reset();
  if (keys.steps && keys.per_epoch) {
    if (prevails(reading, names.steps, names.per_epoch)) {
      keys.per_epoch.reset();
    } else {
      keys.steps.reset();
    }
  }
  const Interval stated{keys.steps, keys.per_epoch};
  const bool is_stated = keys.steps || keys.per_epoch;
  if (!keys.strategy || (keys.strategy == Strategy::epoch && keys.per_epoch == 1)) return stated;
  if (keys.strategy == Strategy::steps) {
    if (is_stated) return stated;
    if (!default_steps) require(reading, names.steps, fmt::format("`{}: steps` needs it.", names.strategy));
    return {.steps = default_steps};
  }
  if (is_stated && prevails(reading, keys.steps ? names.steps : names.per_epoch, names.strategy)) return stated;
  return keys.strategy == Strategy::no ? Interval{.never = true} : Interval{.per_epoch = 1};
}

void resolve_best(LoopConfig& loop, bool has_validation, Reading& reading) {
  if (loop.early_stopping_patience == 0) loop.early_stopping_patience.reset();
  if (!has_validation || loop.evaluation.never) {
    note_no_effect(reading, loop.load_best_model_at_end ? "load_best_model_at_end" : "", "nothing is evaluated");
    loop.load_best_model_at_end = false;
    if (loop.early_stopping_patience)
      reading.refuse("early_stopping_patience",
                     "needs evaluations. Set `val_set_size` and `eval_steps`, or remove it.");
  } else if (loop.early_stopping_patience && !loop.load_best_model_at_end) {
    note_no_effect(reading, "load_best_model_at_end", "`early_stopping_patience` turns it on");
    loop.load_best_model_at_end = true;
  }
}

void resolve_loop(Draft& draft, Reading& reading) {
  LoopConfig& loop = draft.config.loop;
  if (loop.loss_watchdog_threshold == 0.0) loop.loss_watchdog_threshold.reset();
  if (loop.max_steps <= 0) loop.max_steps.reset();
  if (loop.logging.steps == 0.0) reading.refuse("logging_steps", "cannot be 0. Use 1 or more, or a share below 1.");
  loop.saving =
      interval_of(draft.saving, {"save_steps", "saves_per_epoch", "save_strategy"}, default_save_steps, reading);
  loop.evaluation =
      interval_of(draft.evaluation, {"eval_steps", "evals_per_epoch", "eval_strategy"}, loop.logging.steps, reading);
  if (!draft.config.data.has_validation()) note_no_effect(reading, "eval_steps evals_per_epoch", "no `val_set_size`");
  resolve_best(loop, draft.config.data.has_validation(), reading);
  if (loop.global_batch_size && loop.gradient_accumulation_steps != 1) {
    note_no_effect(reading, "gradient_accumulation_steps", "`global_batch_size` is set");
  }
}

void resolve_rates(Config& config, Reading& reading) {
  OptimizerConfig& optimizer = config.optimizer;
  if (optimizer.loraplus_lr_ratio && !config.lora) {
    note_no_effect(reading, "loraplus_lr_ratio", "there is no adapter");
    optimizer.loraplus_lr_ratio.reset();
  }
  if (optimizer.embedding_lr && optimizer.embedding_lr_scale)
    (prevails(reading, "embedding_lr", "embedding_lr_scale") ? optimizer.embedding_lr_scale : optimizer.embedding_lr)
        .reset();
  if (optimizer.embedding_lr && optimizer.learning_rate == 0.0)
    reading.refuse("embedding_lr",
                   "needs a `learning_rate` above 0. To train only the embedding, use `unfrozen_parameters`.");
  if (config.lora && config.lora->saved_modules.empty() && config.lora->trained_tokens.empty() &&
      config.lora->start_from.empty())
    note_no_effect(reading,
                   optimizer.embedding_lr || optimizer.embedding_lr_scale ? "embedding_lr embedding_lr_scale" : "",
                   "the adapter trains no embedding");
}

void resolve_phases(OptimizerConfig& optimizer, Reading& reading) {
  using Schedule = OptimizerConfig::Schedule;
  if (optimizer.cosine_constant_lr_ratio &&
      (optimizer.schedule != Schedule::cosine || optimizer.cosine_min_lr_ratio == 0)) {
    note_no_effect(reading, "cosine_constant_lr_ratio", "it needs `cosine` and a `cosine_min_lr_ratio`");
    optimizer.cosine_constant_lr_ratio.reset();
  }
  const bool has_phases = optimizer.schedule == Schedule::warmup_stable_decay;
  if (has_phases == optimizer.phases.has_value() || reading.wrong.contains("lr_scheduler_kwargs")) return;
  if (has_phases) {
    reading.refuse("lr_scheduler", "needs the length of its decay. Add `lr_scheduler_kwargs: {num_decay_steps: N}`.");
  } else {
    reading.refuse("lr_scheduler_kwargs", "is only for `lr_scheduler: warmup_stable_decay`. Set that, or remove it.");
  }
}

void resolve_optimizer(Draft& draft, ConfigUse use, Reading& reading) {
  using Schedule = OptimizerConfig::Schedule;
  OptimizerConfig& optimizer = draft.config.optimizer;
  if (use == ConfigUse::train) require(reading, "learning_rate", "Add it, such as `learning_rate: 2e-4` for LoRA.");
  if (optimizer.warmup_steps && optimizer.warmup_ratio) {
    const bool idle_ratio = optimizer.warmup_ratio == 0.0 &&
                            reading.place_of("warmup_ratio").layer() == reading.place_of("warmup_steps").layer();
    if (idle_ratio || prevails(reading, "warmup_steps", "warmup_ratio")) {
      optimizer.warmup_ratio.reset();
    } else {
      optimizer.warmup_steps.reset();
    }
  }
  if (optimizer.warmup_steps && draft.warmup_share > 0) {
    optimizer.warmup_steps.reset();
    optimizer.warmup_ratio = draft.warmup_share;
  }
  if (optimizer.schedule == Schedule::constant && (optimizer.warmup_steps > 0 || optimizer.warmup_ratio > 0.0)) {
    note_no_effect(reading, "warmup_steps warmup_ratio", "`constant` has no warm-up, unlike `constant_with_warmup`");
  }
  if (optimizer.schedule != Schedule::cosine && optimizer.cosine_min_lr_ratio != 0) {
    note_no_effect(reading, "cosine_min_lr_ratio", "the schedule is not `cosine`");
  }
  if (optimizer.warmup_min_lr == 0.0) optimizer.warmup_min_lr.reset();
  if (optimizer.warmup_min_lr && !optimizer.warmup_type)
    reading.refuse("warmup_min_lr", "needs a `warmup_type`. Add one, or remove it.");
  if (optimizer.warmup_type && optimizer.schedule != Schedule::linear &&
      optimizer.schedule != Schedule::constant_with_warmup)
    reading.refuse("warmup_type", "needs `lr_scheduler: linear` or `constant_with_warmup`. Set one, or remove it.");
  resolve_rates(draft.config, reading);
  resolve_phases(optimizer, reading);
  const OptimizerConfig usual;
  if (optimizer.kind == OptimizerConfig::Kind::adafactor &&
      (optimizer.beta1 != usual.beta1 || optimizer.beta2 != usual.beta2 || optimizer.epsilon != usual.epsilon)) {
    note_no_effect(reading, "adam_beta1 adam_beta2 adam_epsilon", "the optimizer is Adafactor");
  }
}

// Leaves the template's text, or a name, or neither. `prefix` is that of their keys.
void resolve_template(std::string& name, std::string& source, const std::string& prefix, Reading& reading) {
  if (name == "jinja") {
    require(reading, prefix + "chat_template_jinja", "`chat_template: jinja` needs the template, or its file.");
    name.clear();
  } else if (!name.empty() && !source.empty()) {
    (prevails(reading, prefix + "chat_template", prefix + "chat_template_jinja") ? source : name).clear();
  }
}

bool is_hub_name(std::string_view path) {
  const auto is_file = [&](const char* ending) { return lower_case(path).ends_with(ending); };
  return std::ranges::count(path, '/') <= 1 && std::isalnum(static_cast<unsigned char>(path.front())) != 0 &&
         std::ranges::all_of(path,
                             [](unsigned char c) {
                               return std::isalnum(c) != 0 ||
                                      std::string_view("/-_.").find(static_cast<char>(c)) != std::string_view::npos;
                             }) &&
         std::ranges::none_of(std::array{".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt", ".gz"}, is_file);
}

void resolve_thinking(DatasetConfig& dataset, const std::string& item, Reading& reading) {
  const std::string usual = "reasoning_content";
  if (dataset.split_thinking == false) dataset.split_thinking.reset();
  if (dataset.field_thinking == usual) dataset.field_thinking.clear();
  if (dataset.template_thinking_key == usual) dataset.template_thinking_key.clear();
  for (const auto& [key, name] : {std::pair("field_thinking", dataset.field_thinking),
                                  {"template_thinking_key", dataset.template_thinking_key}}) {
    if (name == "role" || name == "content" || name == "tool_calls")
      reading.refuse(item + key, fmt::format("cannot be `{}`. Name a field that holds only reasoning.", name));
  }
  if (dataset.field_thinking.empty() || !dataset.message_fields.contains(usual)) return;
  if (dataset.field_thinking == dataset.message_fields[usual] ||
      prevails(reading, item + "field_thinking", item + "message_property_mappings." + usual)) {
    dataset.message_fields.erase(usual);
  } else {
    dataset.field_thinking.clear();
  }
}

void resolve_dataset(DatasetConfig& dataset, const DataConfig& data, const std::string& item, ConfigUse use,
                     Reading& reading) {
  require(reading, item + "path", "Name the file that holds the data.");
  const std::string& path = text_of(dataset.path);
  std::error_code error;
  if (use != ConfigUse::plan && !path.empty() && !fs::exists(path, error) && !is_hub_name(path) &&
      path.find_first_of("*?[") == std::string::npos) {
    reading.refuse(item + "path",
                   fmt::format("cannot find {}{}. Give the path of a file on disk, or a name on the hub.", path,
                               dataset.path.is_absolute() ? "" : " in the working folder or beside the config"));
  }
  // The paths are then the user's own, as with `load_dataset("json", data_files=...)`.
  const std::string files_key = item + "data_files";
  for (std::string& file : dataset.data_files)
    if (is_one_of({Value::Kind::scalar, {}, path}, "json csv parquet text arrow"))
      file = data_path().read({Value::Kind::scalar, reading.place_of(files_key), file});

  if (dataset.chat_template == "jinja" && !data.chat_template_jinja.empty()) dataset.chat_template.clear();
  resolve_template(dataset.chat_template, dataset.chat_template_jinja, item, reading);
  if (dataset.drop_system_message == false) dataset.drop_system_message.reset();
  resolve_thinking(dataset, item, reading);
  if (!dataset.shards && dataset.shard_index > 0) note_no_effect(reading, item + "shards_idx", "there are no `shards`");
  if (!dataset.shards || dataset.shard_index == 0) dataset.shard_index.reset();
  if (dataset.shard_index >= dataset.shards.value_or(1))
    reading.refuse(item + "shards_idx", "must be below `shards`, as the parts are counted from 0.");
  if (dataset.chat_template != "tokenizer_default") return;
  if (!data.chat_template_jinja.empty() &&
      reading.place_of(item + "chat_template").layer() >= reading.place_of("chat_template_jinja").layer())
    reading.refuse(item + "chat_template", "contradicts chat_template_jinja, which all data sets use. Remove one.");
  if (data.chat_template.empty()) dataset.chat_template.clear();
}

void resolve_data(DataConfig& data, ConfigUse use, Reading& reading) {
  resolve_template(data.chat_template, data.chat_template_jinja, "", reading);
  if (data.chat_template == "tokenizer_default") data.chat_template.clear();
  if (data.packs_in_order && !data.sample_packing && data.eval_sample_packing != true) {
    note_no_effect(reading, "sample_packing_sequentially", "nothing is packed");
    data.packs_in_order = false;
  }
  if (use != ConfigUse::plan)
    require(reading, "datasets", "Add `datasets: [{path: chats.jsonl, type: chat_template}]`.");
  for (size_t index = 0; index < data.datasets.size(); ++index)
    resolve_dataset(data.datasets[index], data, fmt::format("datasets.{}.", index), use, reading);
  for (size_t index = 0; index < data.test_datasets.size(); ++index)
    resolve_dataset(data.test_datasets[index], data, fmt::format("test_datasets.{}.", index), use, reading);
  if (data.val_set_size > 0 && !data.test_datasets.empty()) {
    if (prevails(reading, "test_datasets", "val_set_size")) {
      data.val_set_size = 0;
    } else {
      data.test_datasets.clear();
    }
  }
}

// Ballast's own keys have the last word.
void apply_fsdp(const FsdpKeys& fsdp, TuningConfig& tuning, const Reading& reading) {
  using enum FsdpKeys::Strategy;
  const auto lists = [&](FsdpKeys::Strategy option) { return std::ranges::count(fsdp.options, option) > 0; };
  const auto is_chosen = [&](FsdpKeys::Strategy option) {
    return fsdp.strategy ? fsdp.strategy == option : lists(option);
  };
  if (!reading.has("sharding") && is_chosen(full)) tuning.sharding = Sharding::full;
  if (!reading.has("sharding") && is_chosen(hybrid)) tuning.sharding = Sharding::node;
  const bool offloads = fsdp.offload.value_or(lists(offload));
  if (!reading.has("offload.parameters") && offloads) tuning.offload_parameters = Offload{.host = Offload::all};
  if (!reading.has("offload.optimizer") && offloads) tuning.offload_optimizer = Offload{.host = Offload::all};
  if (fsdp.activation_checkpointing == true) tuning.gradient_checkpointing = true;
}

// The ranks that Axolotl would give one row, by splitting its tokens or the weights, all share its tokens here.
void resolve_parallel_sizes(Draft& draft, Reading& reading) {
  std::optional<int64_t>& tensor = draft.config.loop.tensor_parallel_size;
  for (const auto& [key, size] :
       {std::pair("tensor_parallel_size", tensor), std::pair("dp_shard_size", draft.dp_shard_size),
        std::pair("dp_replicate_size", draft.dp_replicate_size)})
    if (size.value_or(1) > 1) reading.done_another_way.emplace_back(key);
  Auto<int64_t>& sharing = draft.config.tuning.context_parallel_size;
  if (sharing.value_or(1) > 1 && tensor) sharing = std::min<int64_t>(1024, *sharing * *std::exchange(tensor, {}));
  if (tensor == 1) tensor.reset();
  if (tensor && sharing == 1) sharing.reset();  // as Axolotl still gives those ranks one row
}

void check_offload(const Config& config, Reading& reading) {
  const TuningConfig& tuning = config.tuning;
  if (config.hardware.offload_folder.empty()) {
    std::string idle = "offload.disk_rate";
    for (size_t index = 0; index < config.hardware.nodes.size(); ++index)
      idle += fmt::format(" cluster.nodes.{}.local_disk", index);
    note_no_effect(reading, idle, "there is no `offload.folder`");
  }
  for (const auto& [key, offload] : {std::pair("offload.parameters", tuning.offload_parameters),
                                     std::pair("offload.optimizer", tuning.offload_optimizer),
                                     std::pair("offload.activations", tuning.offload_activations)})
    if (offload && offload->disk > 0 && config.hardware.offload_folder.empty())
      reading.refuse(key, "needs a disk. Add offload.folder, with a folder on each node's own disk.");
}

void check_shares(const std::vector<double>& shares, std::string_view key, Reading& reading) {
  if (!shares.empty() && std::ranges::max(shares) == 0) reading.refuse(key, "are all 0. Give some rank a share.");
}

void check_hardware(const Config& config, Reading& reading) {
  check_shares(config.tuning.batch_shares, "batch_shares", reading);
  check_shares(config.tuning.state_shares, "state_shares", reading);
  if (config.hardware.simulated_gpu.empty() && !reading.wrong.contains("simulated_gpu"))
    reading.refuse("simulated_gpu", "names no GPU. Use one like a100-80gb.");
  for (size_t index = 0; index < config.hardware.nodes.size(); ++index) {
    if (config.hardware.device != DeviceKind::cpu)
      require(reading, fmt::format("cluster.nodes.{}.gpu", index), "Name the model, such as `gpu: a100-80gb`.");
    require(reading, fmt::format("cluster.nodes.{}.host_memory", index), "Add it, such as `host_memory: 256GiB`.");
  }
}

IntervalKeys keys_of(const Interval& interval) {
  return {interval.steps, interval.per_epoch, interval.never ? std::optional(Strategy::no) : std::nullopt};
}

}  // namespace

Config resolve(Draft draft, ConfigUse use, Reading& reading) {
  Config& config = draft.config;
  require(reading, "base_model", "Give the model's folder, or its name on the hub.");
  if (draft.deepspeed) apply_deepspeed(*draft.deepspeed, draft, reading);
  apply_fsdp(draft.fsdp, config.tuning, reading);
  config.precision = precision_of(draft, reading);
  config.quantization = quantization_of(draft, reading);
  config.lora = lora_of(draft, reading);
  resolve_unfrozen(config, reading);
  if (config.rounds_vocabulary == false) config.rounds_vocabulary.reset();
  resolve_data(config.data, use, reading);
  resolve_preference(draft, reading);
  resolve_optimizer(draft, use, reading);
  resolve_loop(draft, reading);
  resolve_parallel_sizes(draft, reading);
  check_offload(config, reading);
  check_hardware(config, reading);
  return std::move(config);
}

Draft draft_of(const Config& config) {
  Draft draft{.config = config};
  draft.load_in_4bit = config.quantization == Quantization::nf4;
  draft.load_in_8bit = config.quantization == Quantization::int8;
  if (config.lora) {
    draft.adapter = draft.load_in_4bit ? Adapter::qlora : Adapter::lora;
    draft.lora = *config.lora;
    if (config.lora->rank > 0) draft.lora_rank = config.lora->rank;
    if (config.lora->alpha > 0) draft.lora_alpha = config.lora->alpha;
  }
  if (config.precision) draft.bf16 = config.precision == Precision::bf16;
  draft.fp16 = config.precision == Precision::fp16;
  draft.evaluation = keys_of(config.loop.evaluation);
  draft.saving = keys_of(config.loop.saving);
  return draft;
}

}  // namespace ballast::config
