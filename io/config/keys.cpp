#include "io/config/keys.h"

#include <limits>

namespace ballast::config {
namespace {

using enum Role;
using Keys = std::vector<Key>;

constexpr double tiny = std::numeric_limits<double>::min();
constexpr Range positive{tiny, 1e9, "above 0"};
constexpr Range not_negative{0, 1e30, "of at least 0"};
constexpr Range share{0, 1, "from 0 to 1"};
constexpr Range below_one{0, 1 - 1e-12, "from 0 to below 1"};

void add(Keys& keys, std::string_view names, Role role, Binding binding, std::string_view note) {
  keys.push_back({names, role, std::move(binding), note});
}

template <typename Item>
void add_list(Keys& keys, std::string_view name, std::vector<Item>& items, Keys (*keys_of)(Item&),
              std::string_view note) {
  const auto item_keys = [&items, keys_of](size_t index) {
    if (index >= items.size()) items.resize(index + 1);
    return keys_of(items[index]);
  };
  Item example;
  const std::string form = "list of items like `- " + std::string(keys_of(example).front().name()) + ": ...`";
  keys.push_back({name, honoured, {.form = form}, note, item_keys, items.size()});
}

// For a key that has only one supported value, and so needs no member.
Binding only(std::string_view spellings) {
  const Codec<int> codec = choice_by_index({spellings});
  return {[read = codec.read](const Value& value) { read(value); }, [] { return ""; }, codec.form};
}

Binding dataset_type(DatasetConfig::Type& type) {
  return {[&type](const Value& value) {
            if (!is_one_of(value, "chat_template")) {
              reject(value,
                     "chat_template for records of `messages`, or no type for records of `input_ids` and `labels`: "
                     "other types are not supported in this version");
            }
            type = DatasetConfig::Type::chat_template;
          },
          [&type] { return type == DatasetConfig::Type::chat_template ? "chat_template" : ""; }, "chat_template"};
}

Codec<TemplateSource> template_source() {
  auto codec = choice<TemplateSource>({"tokenizer_default", "jinja"});
  codec.read = [read = codec.read](const Value& value) {
    if (!is_one_of(value, "tokenizer_default jinja")) {
      reject(value,
             "tokenizer_default for the model's own template, or give one as `chat_template_jinja`: named templates "
             "are not supported in this version");
    }
    return read(value);
  };
  return codec;
}

Keys dataset_keys(DatasetConfig& set) {
  Keys keys;
  add(keys, "path", honoured, held_in(set.path, input_path()), "The data, on disk. Required.");
  add(keys, "type", result, dataset_type(set.type), "Without one, records hold `input_ids` and `labels`.");
  add(keys, "field_messages", result, held_in(set.field_messages, text()), "The field with a record's turns.");
  add(keys, "field_tools", result, held_in(set.field_tools, text()), "The field with its tools.");
  add(keys, "message_field_role message_property_mappings.role", result, held_in(set.message_field_role, text()),
      "The field with a turn's speaker.");
  add(keys, "message_field_content message_property_mappings.content", result,
      held_in(set.message_field_content, text()), "The field with a turn's text.");
  add(keys, "roles_to_train", result, listed_in(set.roles_to_train, text(), "[]"), "Whose turns are learnt.");
  add(keys, "train_on_eos", result, held_in(set.train_on_eos, choice<TrainOnEos>({"turn", "all", "last", "none"})),
      "Which end-of-turn tokens are learnt.");
  add(keys, "chat_template", honoured, only("tokenizer_default"), "The model's own template.");
  add(keys, "ds_type", honoured, only("json"), "The format of the file.");
  add(keys, "split", honoured, only("train"), "The whole file is used.");
  add_other_keys(keys, Scope::dataset);
  return keys;
}

Keys node_group_keys(NodeGroup& group) {
  Keys keys;
  add(keys, "count", honoured, held_in(group.count, integer(1, 100'000)), "Nodes of this kind.");
  add(keys, "gpus", honoured, held_in(group.gpus, integer(1, 1024)), "GPUs in each; on CPUs, ranks.");
  add(keys, "gpu", honoured, held_in(group.gpu, text()), "Their model, such as `a100-80gb`; `device: cpu` needs none.");
  add(keys, "host_memory", honoured, held_in(group.host_memory, size()), "What the job gets of each. Required.");
  add(keys, "cpus", honoured, held_in(group.cpus, integer(1, 65536)), "Cores to ask for on each.");
  add(keys, "partition", honoured, held_in(group.partition, text()), "For sbatch, as are the next two.");
  add(keys, "constraint", honoured, held_in(group.constraint, text()), "The features that the nodes must have.");
  add(keys, "gres", honoured, held_in(group.gres, text()), "In place of `gpu:N`, such as `gpu:a100:8`.");
  return keys;
}

void add_model_keys(Keys& keys, Draft& draft) {
  Config& config = draft.config;
  add(keys, "base_model", honoured, held_in(config.base_model, folder_or_hub_name()), "The model. Required.");
  add(keys, "revision_of_model model_revision", honoured, held_in(config.revision_of_model, text()),
      "Its branch, tag or commit on the hub.");
  add(keys, "output_dir", honoured, held_in(config.output_dir, output_path()), "The run's folder.");
  add(keys, "seed", result, held_in(config.seed, integer(0, std::numeric_limits<int64_t>::max())),
      "Fixes the order of the data and every random draw.");
  add(keys, "deterministic full_determinism", honoured, held_in(config.deterministic, flag()),
      "Fixes the ranks' shares and picks deterministic kernels.");
  add(keys, "tf32", honoured, held_in(config.tf32, flag(), "auto"),
      "Lets a GPU from sm_80 on round the inputs of fp32 products to 10 bits.");
  add(keys, "bf16", result, held_in(draft.bf16, flag(), "auto"), "False, without `fp16`, is fp32.");
  add(keys, "fp16", result, held_in(draft.fp16, flag()), "Applies unless `bf16` is true.");
  add(keys, "bfloat16", honoured, held_in(draft.bfloat16, flag()), "True is `bf16: true`.");
  add(keys, "float16", honoured, held_in(draft.float16, flag()), "True is `fp16: true`.");
  add(keys, "float32", honoured, held_in(draft.float32, flag()), "True is `bf16: false`.");
}

void add_adapter_keys(Keys& keys, Draft& draft) {
  LoraConfig& lora = draft.lora;
  add(keys, "adapter", result, held_in(draft.adapter, choice<Adapter>({"lora", "qlora"})),
      "Without one, all the weights are trained. `qlora` is `lora` with `load_in_4bit`.");
  add(keys, "load_in_4bit", result, held_in(draft.load_in_4bit, flag()), "Frozen weights in NF4. Needs an adapter.");
  add(keys, "load_in_8bit", result, held_in(draft.load_in_8bit, flag()), "Frozen weights in int8. Needs an adapter.");
  add(keys, "lora_r", result, held_in(draft.lora_rank, integer(1, 1 << 20)), "The adapter's rank.");
  add(keys, "lora_alpha", result, held_in(draft.lora_alpha, number(positive)), "Its scale is alpha / rank.");
  add(keys, "lora_dropout", result, held_in(lora.dropout, number(below_one)), "Dropout on its input.");
  add(keys, "peft_use_rslora", result, held_in(lora.rank_stabilized, flag()), "Scales by alpha / sqrt(rank).");
  add(keys, "lora_target_linear", result, held_in(lora.target_linear, flag()),
      "Adapts every projection in the blocks.");
  add(keys, "lora_target_modules", result, listed_in(lora.target_modules, text(), ""),
      "The ends of module names, such as `q_proj`; or `all-linear`.");
  add(keys, "lora_modules_to_save", result, listed_in(lora.saved_modules, text(), ""),
      "Modules that are trained whole: the embedding, the head or norms.");
  add(keys, "lora_model_dir", result, held_in(lora.start_from, folder_or_hub_name()),
      "An adapter to start from. It supplies the rank, alpha and targets that are unset.");
}

void add_data_keys(Keys& keys, Draft& draft) {
  DataConfig& data = draft.config.data;
  add_list(keys, "datasets", data.datasets, dataset_keys, "What to train on. `plan` does without.");
  add(keys, "sequence_len", result, held_in(data.sequence_len, integer(2)),
      "Tokens a row; longer samples are dropped.");
  add(keys, "sample_packing", result, held_in(data.sample_packing, flag()), "Fills each row with several samples.");
  add(keys, "eval_sample_packing", honoured, held_in(data.eval_sample_packing, flag()),
      "The same for evaluation. Follows `sample_packing`.");
  add(keys, "shuffle shuffle_merged_datasets", result, held_in(data.shuffle, flag()), "False keeps file order.");
  add(keys, "val_set_size", result, held_in(data.val_set_size, count_or_share()), "Samples kept for evaluation.");
  add(keys, "train_on_inputs", result, held_in(data.train_on_inputs, flag()), "Learns the prompts too.");
  add(keys, "chat_template", honoured, held_in(draft.chat_template, template_source()),
      "Named templates are not supported in this version.");
  add(keys, "chat_template_jinja", result, held_in(data.chat_template_jinja, template_or_its_file()),
      "Replaces the model's own template.");
  add(keys, "dataset_prepared_path", honoured, held_in(data.prepared_path, output_path()),
      "Where prepared data is kept, in place of the user's cache.");
  add(keys, "dataset_num_proc dataset_processes", honoured, held_in(data.processes, integer(1, 4096)),
      "Threads that prepare data; every core if unset.");
}

void add_optimizer_keys(Keys& keys, OptimizerConfig& optimizer) {
  const auto kinds = choice<OptimizerConfig::Kind>(
      {"adamw_torch adamw adamw_torch_fused adamw_hf adamw_apex_fused adamw_torch_xla paged_adamw_32bit",
       "adamw_bnb_8bit adamw_8bit paged_adamw_8bit adamw_torch_8bit", "adafactor"});
  const auto schedules = choice<OptimizerConfig::Schedule>({"constant", "constant_with_warmup", "linear", "cosine"});
  add(keys, "optimizer", result, held_in(optimizer.kind, kinds),
      "AdamW's other names, fused, paged and 8-bit, are accepted too.");
  add(keys, "learning_rate", result, held_in(optimizer.learning_rate, number(not_negative)), "Required to train.");
  add(keys, "adam_beta1", result, held_in(optimizer.beta1, number(below_one)), "Decay of AdamW's first moment.");
  add(keys, "adam_beta2", result, held_in(optimizer.beta2, number(below_one)), "Decay of its second moment.");
  add(keys, "adam_epsilon", result, held_in(optimizer.epsilon, number(positive)), "Added to its denominator.");
  add(keys, "weight_decay", result, held_in(optimizer.weight_decay, number(not_negative)), "Decoupled, as in AdamW.");
  add(keys, "max_grad_norm", result, held_in(optimizer.max_grad_norm, number(not_negative)), "0 doesn't clip.");
  add(keys, "lr_scheduler", result, held_in(optimizer.schedule, schedules), "`constant` has no warm-up.");
  add(keys, "cosine_min_lr_ratio", result, held_in(optimizer.cosine_min_lr_ratio, number(share)),
      "Where `cosine` ends, as a share of the learning rate.");
  add(keys, "warmup_steps", result, held_in(optimizer.warmup_steps, integer(0)), "The length of the warm-up.");
  add(keys, "warmup_ratio", result, held_in(optimizer.warmup_ratio, number(share)), "Or its share of all the steps.");
}

// transformers' own argument may be true, for the newest checkpoint, which is what happens anyway.
Codec<std::string> checkpoint_path() {
  Codec<std::string> codec = input_path();
  codec.read = [read = codec.read](const Value& value) { return is_one_of(value, "true false") ? "" : read(value); };
  return codec;
}

void add_loop_keys(Keys& keys, Draft& draft) {
  LoopConfig& loop = draft.config.loop;
  const auto strategies = choice<Strategy>({"no", "steps", "epoch"});
  add(keys, "num_epochs", honoured, held_in(loop.num_epochs, number(positive)), "Passes over the data.");
  add(keys, "max_steps", honoured, held_in(loop.max_steps, integer(-1)), "In place of `num_epochs`, if above 0.");
  add(keys, "global_batch_size", honoured, held_in(loop.global_batch_size, integer(1)),
      "Rows a step, on any number of ranks.");
  add(keys, "gradient_accumulation_steps", honoured, held_in(loop.gradient_accumulation_steps, integer(1)),
      "Only gives the default of `global_batch_size`.");
  add(keys, "logging_steps", honoured, held_in(loop.logging.steps, count_or_share()), "Steps between log lines.");
  add(keys, "eval_steps", honoured, held_in(draft.evaluation.steps, count_or_share()), "Steps between evaluations.");
  add(keys, "evals_per_epoch", honoured, held_in(draft.evaluation.per_epoch, integer(0)), "Or their number an epoch.");
  add(keys, "eval_strategy evaluation_strategy", honoured, held_in(draft.evaluation.strategy, strategies),
      "`steps`, by itself, follows `logging_steps`.");
  add(keys, "save_steps", honoured, held_in(draft.saving.steps, count_or_share()), "Steps between checkpoints.");
  add(keys, "saves_per_epoch", honoured, held_in(draft.saving.per_epoch, integer(0)), "Or their number an epoch.");
  add(keys, "save_strategy", honoured, held_in(draft.saving.strategy, strategies),
      "`steps`, by itself, is every 500. The last step is always saved.");
  add(keys, "save_seconds", honoured, held_in(loop.save_seconds, number(positive)),
      "Also saves each time that this many have passed.");
  add(keys, "save_total_limit", honoured, held_in(loop.save_total_limit, integer(1)),
      "Checkpoints to keep, besides the best and the recovery saves.");
  add(keys, "recovery_save_seconds", honoured, held_in(loop.recovery_save_seconds, number(not_negative)),
      "The shortest time between automatic saves. 0 makes none.");
  add(keys, "load_best_model_at_end", honoured, held_in(loop.load_best_model_at_end, flag()),
      "`final/` gets the step with the lowest evaluation loss.");
  add(keys, "early_stopping_patience", honoured, held_in(loop.early_stopping_patience, integer(0)),
      "Ends the run after this many evaluations without a new lowest loss. Implies `load_best_model_at_end`.");
  add(keys, "resume_from_checkpoint", honoured, held_in(loop.resume_from, checkpoint_path()),
      "Starts from this checkpoint, in place of the newest in `output_dir`.");
}

// Axolotl's other values ask for recomputation with one or another kind of offload, which the plan chooses here.
Codec<bool> recomputation() {
  Codec<bool> codec = flag();
  codec.read = [](const Value& value) { return is_one_of(value, "offload offload_disk unsloth") || read_flag(value); };
  return codec;
}

void add_tuning_keys(Keys& keys, TuningConfig& tuning) {
  const auto offload = choice<bool>({"none false", "cpu true legacy"});
  add(keys, "micro_batch_size", honoured, held_in(tuning.micro_batch_size, integer(1), "auto"),
      "Rows that a rank computes at once.");
  add(keys, "wave_size", honoured, held_in(tuning.wave_size, integer(1), "auto"),
      "Micro-batches that share one gather of the weights.");
  add(keys, "sharding", honoured,
      held_in(tuning.sharding, choice<Sharding>({"full", "node", "replicate_frozen"}), "auto"),
      "Over all ranks, within each node, or only what is trained.");
  add(keys, "gradient_checkpointing", honoured, held_in(tuning.gradient_checkpointing, recomputation(), "auto"),
      "Recomputes activations in the backward pass.");
  add(keys, "keep_gathered", honoured, held_in(tuning.keep_gathered, flag(), "auto"),
      "Keeps gathered weights until the step ends.");
  add(keys, "offload.parameters", honoured, held_in(tuning.offload_parameters, offload, "auto"),
      "Keeps the weights in host memory.");
  add(keys, "offload.optimizer", honoured, held_in(tuning.offload_optimizer, offload, "auto"),
      "The same for gradients and optimizer state.");
  add(keys, "offload.activations activation_offloading", honoured, held_in(tuning.offload_activations, offload, "auto"),
      "The same for saved activations.");
  add(keys, "snapshot_to_host", honoured, held_in(tuning.snapshot_to_host, flag(), "auto"),
      "A save copies a GPU's state to host memory first, so that training needn't wait for the disk.");
  add(keys, "mlp_tile_tokens", honoured, held_in(tuning.mlp_tile_tokens, integer(1), "auto"),
      "Tokens that pass through an MLP at once.");
  add(keys, "batch_shares", honoured, listed_in(tuning.batch_shares, number(not_negative), "auto"),
      "Each rank's weight in the batch, such as `[3, 1]`.");
  add(keys, "state_shares", honoured, listed_in(tuning.state_shares, number(not_negative), "auto"),
      "Each rank's weight in the sharded state.");
}

void add_hardware_keys(Keys& keys, HardwareConfig& hardware) {
  add(keys, "device", honoured, held_in(hardware.device, choice<DeviceKind>({"cpu", "cuda", "simulated"}), "auto"),
      "What computes.");
  add(keys, "device_memory", honoured, listed_in(hardware.device_memory, size(), "auto"),
      "A cap for all ranks, or for each.");
  add(keys, "simulated_gpu", honoured, listed_in(hardware.simulated_gpu, text(), "[]"),
      "What `simulated` behaves as, on all ranks or on each.");
  add_list(keys, "cluster.nodes", hardware.nodes, node_group_keys, "Groups of nodes to plan for.");
}

}  // namespace

std::vector<Key> key_table(Draft& draft) {
  Keys keys;
  add_model_keys(keys, draft);
  add_adapter_keys(keys, draft);
  add_data_keys(keys, draft);
  add_optimizer_keys(keys, draft.config.optimizer);
  add_loop_keys(keys, draft);
  add_tuning_keys(keys, draft.config.tuning);
  add_hardware_keys(keys, draft.config.hardware);
  add_launch_keys(keys, draft.config.launch);
  add_other_keys(keys, Scope::top);
  return keys;
}

}  // namespace ballast::config
