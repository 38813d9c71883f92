#include "io/config/keys.h"

#include <limits>

namespace ballast::config {
namespace {

using enum Role;

Keys node_group_keys(NodeGroup& group) {
  Keys keys;
  add(keys, "count", honoured, held_in(group.count, integer(1, 100'000)), "Nodes of this kind.");
  add(keys, "gpus", honoured, held_in(group.gpus, integer(1, 1024)), "GPUs in each; on CPUs, ranks.");
  add(keys, "gpu", honoured, held_in(group.gpu, text()), "Their model, such as `a100-80gb`; `device: cpu` needs none.");
  add(keys, "host_memory", honoured, held_in(group.host_memory, size()), "What the job gets of each. Required.");
  add(keys, "device_memory", honoured, held_in(group.device_memory, size()),
      "What each GPU has, if the plan is to assume another size than that of `gpu`.");
  add(keys, "local_disk", honoured, held_in(group.local_disk, size()), "What is free in `offload.folder` on each.");
  add(keys, "cpus", honoured, held_in(group.cpus, integer(1, 65536)), "Cores to ask for on each.");
  add(keys, "partition", honoured, held_in(group.partition, text()), "For sbatch, as are the next three.");
  add(keys, "constraint", honoured, held_in(group.constraint, text()), "The features that the nodes must have.");
  add(keys, "gres", honoured, held_in(group.gres, text()), "In place of `gpu:N`, such as `gpu:a100:8`.");
  add(keys, "time", honoured, held_in(group.time, text()), "In place of `slurm.time`, such as `\"4:00:00\"`.");
  return keys;
}

void add_model_keys(Keys& keys, Draft& draft) {
  Config& config = draft.config;
  add(keys, "base_model", honoured, held_in(config.base_model, folder_or_hub_name()), "The model. Required.");
  add(keys, "revision_of_model model_revision", honoured, held_in(config.revision_of_model, text()),
      "Its branch, tag or commit on the hub.");
  add(keys, "model_config overrides_of_model_config", result, held_in(config.model_overrides, free_mapping()),
      "Replaces fields of the model's config.json, in the run and in its result.");
  add(keys, "resize_token_embeddings_to_32x", result, held_in(config.rounds_vocabulary, flag()),
      "Grows the embedding and the head to the tokenizer's size, rounded up to a multiple of 32.");
  add(keys, "unfrozen_parameters", result, listed_in(config.unfrozen_parameters, text(), ""),
      "Trains only the tensors whose names start with one of these patterns. Not for an adapter.");
  add(keys, "neftune_noise_alpha", result, or_neutral(held_in(config.neftune_noise_alpha, number(positive)), "false 0"),
      "Adds uniform noise to the embeddings in training, of up to this over the root of a sample's size.");
  add(keys, "output_dir", honoured, held_in(config.output_dir, output_path()), "The run's folder.");
  add(keys, "seed", result, held_in(config.seed, integer(0, std::numeric_limits<int64_t>::max())),
      "Fixes the order of the data and every random draw.");
  add(keys, "deterministic full_determinism", honoured, held_in(config.deterministic, flag()),
      "Fixes the ranks' shares and picks deterministic kernels.");
  add(keys, "reference_fallback", honoured, held_in(config.reference_fallback, flag()),
      "Goes on, far more slowly, when a kernel fails its check at the start.");
  add(keys, "tf32", honoured, held_in(config.tf32, flag(), "auto"),
      "Lets a GPU from sm_80 on round the inputs of fp32 products to 10 bits.");
  add(keys, "bf16", result, held_in(draft.bf16, flag(), "auto"), "False, without `fp16`, is fp32.");
  add(keys, "fp16", result, held_in(draft.fp16, flag()), "Applies unless `bf16` is true.");
  add(keys, "bfloat16", honoured, held_in(draft.bfloat16, flag()), "True is `bf16: true`.");
  add(keys, "float16", honoured, held_in(draft.float16, flag()), "True is `fp16: true`.");
  add(keys, "float32", honoured, held_in(draft.float32, flag()), "True is `bf16: false`.");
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
  add(keys, "loss_watchdog_threshold", honoured, held_in(loop.loss_watchdog_threshold, number(not_negative)),
      "Fails the run when the loss stays above this.");
  add(keys, "loss_watchdog_patience", honoured, held_in(loop.loss_watchdog_patience, integer(0)),
      "For this many steps in a row.");
  add(keys, "use_tensorboard", honoured, held_in(loop.use_tensorboard, flag()),
      "Copies the metrics into event files, in `tensorboard/`.");
}

// Axolotl's other values ask for recomputation with one or another kind of offload, which the plan chooses here.
Codec<bool> recomputation() {
  Codec<bool> codec = flag();
  codec.read = [](const Value& value) { return is_one_of(value, "offload offload_disk unsloth") || read_flag(value); };
  return codec;
}

void add_tuning_keys(Keys& keys, TuningConfig& tuning, HardwareConfig& hardware) {
  const Codec<Offload> offload = offload_places();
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
      "Keeps the weights in host memory, or on a disk. `auto` chooses for each unit, and fills the GPU first.");
  add(keys, "offload.optimizer", honoured, held_in(tuning.offload_optimizer, offload, "auto"),
      "Keeps the gradients and the optimizer state in host memory, or on a disk.");
  add(keys, "offload.activations activation_offloading", honoured, held_in(tuning.offload_activations, offload, "auto"),
      "Keeps each block's saved input in host memory, or on a disk.");
  add(keys, "offload.folder", honoured, held_in(hardware.offload_folder, text()),
      "A folder on each node's own disk, which may name variables such as `$TMPDIR`. `nvme` needs it.");
  add(keys, "offload.disk_rate", honoured, held_in(hardware.disk_rate, size()),
      "What that disk reads or writes in a second, for the estimate. Without it, the plan assumes 2 GiB.");
  add(keys, "context_parallel_size sequence_parallel_degree", honoured,
      held_in(tuning.context_parallel_size, integer(1, 1024), "auto"),
      "Ranks that share each row. A number also divides the default of `global_batch_size`.");
  add(keys, "snapshot_to_host", honoured, held_in(tuning.snapshot_to_host, flag(), "auto"),
      "A save copies a GPU's state to host memory first, so that training needn't wait for the disk. A job with "
      "optimizer state on a disk takes no such copy.");
  add(keys, "mlp_tile_tokens", honoured, held_in(tuning.mlp_tile_tokens, integer(1), "auto"),
      "Tokens that pass through an MLP at once.");
  add(keys, "batch_shares", honoured, listed_in(tuning.batch_shares, number(not_negative), "auto"),
      "Each rank's weight in the batch, such as `[3, 1]`.");
  add(keys, "state_shares", honoured, listed_in(tuning.state_shares, number(not_negative), "auto"),
      "Each rank's weight in the sharded state.");
}

void add_other_trainers_keys(Keys& keys, Draft& draft) {
  const auto keep = [&draft](const Value& value) {
    draft.deepspeed = is_one_of(value, "false") ? std::nullopt : std::optional(value);
  };
  add(keys, "deepspeed", honoured, {keep, [] { return ""; }, "file, or mapping"},
      "See the tables of DeepSpeed's keys.");
  const auto strategies = choice<FsdpKeys::Strategy>({"full_shard 1", "hybrid_shard hybrid_shard_zero2 4 5",
                                                      "shard_grad_op no_shard 2 3 false", "offload", "auto_wrap"});
  Binding options = listed_in(draft.fsdp.options, strategies, "");
  options.read = [read = options.read](Value value) {
    for (const std::string_view word : words_of(value.text))
      value.items.push_back({Value::Kind::scalar, value.place, std::string(word)});
    value.kind = Value::Kind::list;
    read(value);
  };
  add(keys, "fsdp", honoured, options, "`full_shard` is `sharding: full`, and `hybrid_shard` is `node`.");
  add(keys, "fsdp_config.sharding_strategy fsdp_config.fsdp_sharding_strategy", honoured,
      held_in(draft.fsdp.strategy, strategies), "Is read as `fsdp` is.");
  add(keys, "fsdp_config.offload_params fsdp_config.fsdp_offload_params", honoured, held_in(draft.fsdp.offload, flag()),
      "True offloads the parameters and the optimizer. False leaves that to the plan.");
  add(keys, "fsdp_config.activation_checkpointing fsdp_config.fsdp_activation_checkpointing", honoured,
      held_in(draft.fsdp.activation_checkpointing, flag()), "True is `gradient_checkpointing: true`.");
  add(keys, "tensor_parallel_size", honoured, held_in(draft.config.loop.tensor_parallel_size, integer(1, 1 << 20)),
      "Divides the default of `global_batch_size`, and multiplies a `context_parallel_size` of over 1.");
  add(keys, "dp_shard_size", honoured, held_in(draft.dp_shard_size, integer(1)),
      "Is accepted, with a notice. `sharding` decides.");
  add(keys, "dp_replicate_size", honoured, held_in(draft.dp_replicate_size, integer(1)),
      "Is accepted, with a notice. `sharding` decides.");
}

void add_hardware_keys(Keys& keys, HardwareConfig& hardware) {
  add(keys, "device", honoured, held_in(hardware.device, choice<DeviceKind>({"cpu", "cuda", "simulated"}), "auto"),
      "What computes.");
  add(keys, "device_memory", honoured, listed_in(hardware.device_memory, size(), "auto"),
      "A cap for all ranks, or for each.");
  add(keys, "simulated_gpu", honoured, listed_in(hardware.simulated_gpu, text(), "[]"),
      "What `simulated` behaves as, on all ranks or on each.");
  add_list(keys, "cluster.nodes", hardware.nodes, node_group_keys, "Groups of nodes to plan for.");
  add(keys, "cluster.network", honoured, held_in(hardware.network_rate, link_rate()),
      "A node's link to the others, for the estimate. Without it, the measured rate is used, or 100Gbit.");
}

}  // namespace

std::vector<Key> key_table(Draft& draft) {
  Keys keys;
  add_model_keys(keys, draft);
  add_adapter_keys(keys, draft);
  add_data_keys(keys, draft);
  add_preference_keys(keys, draft);
  add_optimizer_keys(keys, draft);
  add_loop_keys(keys, draft);
  add_tuning_keys(keys, draft.config.tuning, draft.config.hardware);
  add_other_trainers_keys(keys, draft);
  add_hardware_keys(keys, draft.config.hardware);
  add_launch_keys(keys, draft.config.launch);
  add_other_keys(keys, Scope::top);
  return keys;
}

}  // namespace ballast::config
