// The rows of the key table that Ballast knows and doesn't honour.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "io/config/keys.h"

namespace ballast::config {
namespace {

using Kind = Value::Kind;
using enum Scope;

struct Harmless {
  Scope scope;
  std::string_view names;
  std::string_view reason;
};

struct Unsupported {
  Scope scope;
  std::string_view names;
  std::string_view remedy;
  std::string_view neutral = "false";  // space-separated values that ask for nothing
};

constexpr auto harmless = std::to_array<Harmless>({
    {top,
     "attn_implementation flash_attention flash_attn_* flash_optimum xformers_attention sdp_attention sdpa_varlen "
     "flex_attention flex_attn_compile_kwargs eager_attention sage_attention fused_attn_kernel liger_* "
     "cut_cross_entropy chunked_cross_entropy chunked_cross_entropy_num_chunks lora_mlp_kernel lora_qkv_kernel "
     "lora_o_kernel lora_embedding_kernel unsloth_* use_kernels torch_compile torch_compile_* nf4_backend "
     "large_head_attention gemma4_hybrid_attn_impl experts_implementation expert_backend use_scattermoe use_sonicmoe "
     "moe_grouped_backend moe_dequant_chunk_size moe_bnb_fast",
     "Ballast chooses its own kernels."},
    {top,
     "expert_parallel_size expert_parallel_backend expert_parallel_num_nvl_bytes expert_parallel_num_rdma_bytes "
     "expert_parallel_fallback_on_unsupported",
     "Experts are sharded like all other weights."},
    {top,
     "gradient_checkpointing_kwargs selective_checkpointing layer_offloading tiled_mlp tiled_mlp_* eval_batch_size "
     "auto_find_batch_size device_map max_memory gpu_memory_limit low_cpu_mem_usage lora_on_cpu "
     "qlora_sharded_model_loading experimental_skip_move_to_device embeddings_skip_upcast gc_steps gc_collect_steps "
     "torch_empty_cache_steps torchdistx_path",
     "The plan places everything in memory."},
    {top,
     "pad_to_sequence_len pad_to_multiple_of batch_flattening max_packed_sequence_len sample_packing_group_size "
     "sample_packing_bin_size sample_packing_eff_est sample_packing_mp_start_method multipack_real_batches "
     "total_num_tokens total_supervised_tokens dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor "
     "dataset_keep_in_memory num_dataset_shards_to_save remove_unused_columns",
     "Ballast packs and loads data in its own way."},
    {top,
     "use_wandb wandb_* use_mlflow mlflow_* hf_mlflow_log_artifacts use_comet comet_* use_trackio "
     "trackio_* use_swanlab swanlab_* use_otel_metrics otel_* "
     "report_to include_tokens_per_second include_tkps logging_nan_inf_filter "
     "profiler_steps profiler_steps_start debug",
     "Metrics go to metrics.jsonl, and to TensorBoard's files, which `wandb sync` uploads."},
    {top,
     "eval_on_start eval_table_size eval_max_new_tokens eval_table_max_new_tokens do_causal_lm_eval "
     "eval_causal_lm_metrics do_bench_eval bench_dataset bench_split metric_for_best_model greater_is_better "
     "generate_samples num_generation_samples generation_* gradio_*",
     "Evaluation measures the loss only."},
    {top,
     "model_type type_of_model tokenizer_type tokenizer_use_fast is_llama_derived_model is_mistral_derived_model "
     "is_qwen_derived_model is_falcon_derived_model base_model_ignore_patterns lora_fan_in_fan_out trust_remote_code",
     "The model's own files say what it is, and none of its code is run."},
    {top, "hub_model_id hub_strategy hub_revision push_dataset_to_hub hf_use_auth_token",
     "Nothing is uploaded, and downloads use HF_TOKEN."},
    {top, "auto_resume_from_checkpoints save_safetensors save_only_model save_first_step tokenizer_save_jinja_files",
     "A run always resumes, from checkpoints in Ballast's format."},
    {top, "local_rank world_size ddp ddp_* use_ray ray_* resources_per_worker", "Ranks come from MPI or Slurm."},
    {top,
     "deepcompile fsdp_version fsdp_final_state_dict_type fsdp_config.fsdp_* fsdp_config.version "
     "fsdp_config.limit_all_gathers "
     "fsdp_config.sync_module_states fsdp_config.use_orig_params fsdp_config.cpu_ram_efficient_loading "
     "fsdp_config.cpu_offload_pin_memory "
     "fsdp_config.auto_wrap_policy fsdp_config.transformer_layer_cls_to_wrap fsdp_config.min_num_params "
     "fsdp_config.state_dict_type "
     "fsdp_config.final_state_dict_type fsdp_config.reshard_after_forward fsdp_config.backward_prefetch "
     "fsdp_config.forward_prefetch",
     "Ballast gathers, prefetches and saves in its own way."},
    {deepspeed,
     "zero_optimization.stage3_* zero_optimization.overlap_comm zero_optimization.contiguous_gradients "
     "zero_optimization.sub_group_size "
     "zero_optimization.reduce_* zero_optimization.allgather_* zero_optimization.max_* zero_optimization.gather_* "
     "zero_optimization.prefetch_bucket_size zero_optimization.param_persistence_threshold "
     "zero_optimization.model_persistence_threshold "
     "zero_optimization.round_robin_gradients zero_optimization.memory_efficient_linear "
     "zero_optimization.zero_hpz_partition_size "
     "zero_optimization.mics_* zero_optimization.cpu_offload* zero_optimization.ignore_unused_parameters "
     "zero_optimization.offload_optimizer.* "
     "zero_optimization.offload_param.* activation_checkpointing aio compile sparse_gradients",
     "The plan sizes and places every buffer."},
    {deepspeed,
     "fp16.* bf16.* bfloat16.* communication_data_type data_types prescale_gradients gradient_predivide_factor",
     "Gradients and master weights are fp32, and the loss scale is dynamic."},
    {deepspeed,
     "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer optimizer.params.torch_adam optimizer.params.fused "
     "optimizer.legacy_fusion",
     "Ballast has one AdamW."},
    {deepspeed,
     "steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger tensorboard wandb "
     "csv_monitor comet checkpoint",
     "Metrics and checkpoints are Ballast's own."},
    {top,
     "precompute_ref_log_probs rl_adapter_ref_model dpo_padding_free dpo_use_liger_kernel dpo_use_logits_to_keep "
     "dpo_generate_during_eval",
     "The reference is always scored once, before training, and pairs are never padded."},
    {top, "peft_layers_pattern loraplus_lr_embedding", "Ballast knows the blocks, and puts no LoRA on an embedding."},
    {top, "eta_min", "Axolotl ignores it too. `cosine_min_lr_ratio` sets the lowest learning rate."},
    {top, "torch_dtype", "Axolotl ignores it too. `bf16` and `fp16` set the precision."},
    {top, "test_value", "Axolotl ignores it too."},
    {top, "strict", "Keys are always checked."},
    {dataset, "trust_remote_code preprocess_shards", "Ballast reads the file itself."},
});

constexpr auto unsupported = std::to_array<Unsupported>({
    {top, "fsdp_config.mixed_precision_policy fsdp_config.fsdp_mixed_precision_policy", "Use `bf16` or `fp16`."},
    {top, "added_tokens_overrides shrink_embeddings fix_untrained_tokens",
     "Remove it, or use a `base_model` whose tokenizer and embeddings are already as you want them."},
    {top, "tokenizer_config tokenizer_use_mistral_common base_model_config",
     "Remove it, and put those files in the folder of `base_model`."},
    {top, "tokenizer_legacy", "Remove it: the model's tokenizer is used as it was saved.", ""},
    {top, "model_kwargs overrides_of_model_kwargs rope_scaling", "Put the change under `model_config`."},
    {top, "peft_ensure_weight_tying", "Remove it: `lora_modules_to_save` trains a tied embedding and head apart."},
    {top, "lisa_*", "Remove it to train all the weights, or use `unfrozen_parameters` or `adapter: lora`."},
    {top, "peft peft_layer_replication relora relora_* mixlora_*",
     "Remove it to train plain LoRA on `lora_target_modules`."},
    {top, "peft_init_lora_weights", "Remove it, or start from an adapter with `lora_model_dir`.", "true"},
    {top, "merge_lora", "Remove it, and after training run `ballast consolidate --merge`."},
    {top,
     "gptq gptq_* qat quantization gemma4_fp8_nonexpert gemma4_nf4_nonexpert dsv4_fp4_grouped_mode nvfp4_merge_aware "
     "nvfp4_merge_aware_start_step",
     "Use an unquantised model, with `load_in_4bit` or `load_in_8bit`."},
    {top, "nonexpert_quantization", "Remove it: `load_in_4bit` and `load_in_8bit` cover all projections.", "none bf16"},
    {top, "expert_parallel_token_capacity", "Remove it: no token is dropped, whatever the routing."},
    {top, "fp8 fp8_*", "Use `bf16`."},
    {top, "pretraining_dataset streaming", "List files on disk under `datasets`."},
    {top, "group_by_length curriculum_sampling shuffle_before_merging_datasets",
     "Remove it: `sample_packing` avoids padding, and `shuffle: false` keeps file order."},
    {top, "dataset_shard_num dataset_shard_idx", "Give each data set `shards` and `shards_idx`."},
    {top, "eval_sequence_len", "Use `sequence_len`, which evaluation follows."},
    {top, "dataloader_drop_last", "Remove it: an epoch's short last batch is trained."},
    {top, "batch_size", "Use `global_batch_size`, which counts the rows of all ranks."},
    {top, "optim_args optim_target_modules lr_groups adam_beta3 adam_epsilon2",
     "Remove it, and use `learning_rate`, `adam_beta1`, `adam_beta2` and `adam_epsilon`."},
    {top, "lr_quadratic_warmup lr_div_factor jagged_restart_*",
     "Remove it, and use `lr_scheduler`, `warmup_steps` and `cosine_min_lr_ratio`."},
    {top, "noisy_embedding_alpha", "Use `neftune_noise_alpha`.", "false 0"},
    {top, "trl dpo_* kto_* max_prompt_len", "Remove it. docs/preferences.md lists the settings of each objective."},
    {top,
     "reward_model process_reward_model use_dft use_eaft use_pose s2_attention scaling_softmax reinit_weights "
     "trainer_cls",
     "Remove it: Ballast trains the model as it is, on supervised data or on preferences."},
    {deepspeed, "optimizer.params.adam_w_mode optimizer.params.bias_correction", "Remove it to use AdamW.", "true"},
    {deepspeed, "optimizer.params.amsgrad", "Remove it to use AdamW."},
    {deepspeed, "zero_optimization.zero_quantized_*", "Remove it; `load_in_4bit` shrinks frozen weights."},
    {deepspeed,
     "amp progressive_layer_drop curriculum_learning data_efficiency compression_training sparse_attention elasticity "
     "autotuning "
     "tensor_parallel pipeline hybrid_engine",
     "Remove it. `bf16`, `sharding` and `elastic` are the nearest."},
    {dataset, "field_human field_model input_format input_transform",
     "Remove it, and convert the records to `messages` for `type: chat_template`."},
});

Key refusal_of(const Unsupported& row) {
  const auto read = [row](const Value& value) {
    if (!is_neutral(value, row.neutral))
      throw BadValue(fmt::format("is not supported in this version. {}", row.remedy));
  };
  return {row.names, Role::refused, {.read = read, .form = std::string(row.neutral)}, row.remedy};
}

void check_plugins(const Value& plugins) {
  if (!plugins.is(Kind::list)) reject(plugins, "a list");
  constexpr std::array idle = {".LigerPlugin", ".CutCrossEntropyPlugin", ".KernelsPlugin", ".ExpertParallelPlugin",
                               ".SwanLabPlugin"};
  for (const Value& plugin : plugins.items) {
    if (std::ranges::any_of(idle, [&](const char* name) { return plugin.text.ends_with(name); })) continue;
    reject(plugin,
           "only Liger, Cut Cross Entropy, Kernels, Expert Parallel and SwanLab, which leave the result as it is: no "
           "plugin is "
           "run");
  }
}

void check_stored_format(const Value& format) {
  if (!is_one_of(format, "mxfp4config false"))
    reject(format, "Mxfp4Config, or an unquantised model with `load_in_4bit` or `load_in_8bit`");
}

void check_mxfp4_options(const Value& options) {
  if (!options.is(Kind::mapping)) reject(options, "a mapping like `{dequantize: true}`");
  for (const Value& option : options.items) {
    if (option.key != "dequantize" && option.key != "modules_to_not_convert")
      throw BadValue(fmt::format("`{:.60}` isn't an option of Mxfp4Config. Remove it.", option.key));
  }
}

void check_nf4_options(const Value& options) {
  if (is_neutral(options, "false")) return;
  if (!options.is(Kind::mapping)) reject(options, "a mapping like `{bnb_4bit_use_double_quant: true}`");
  for (const Value& option : options.items) {
    if (option.is(Kind::null) || option.key == "bnb_4bit_quant_storage" ||
        (option.key == "bnb_4bit_quant_type" && is_one_of(option, "nf4")) ||
        (option.key == "bnb_4bit_use_double_quant" && read_flag(option)))
      continue;
    throw BadValue(
        fmt::format("`{:.60}` can't be changed. Remove it, to use NF4 with double quantisation.", option.key));
  }
}

// These have no effect with some values, and are refused with the others.
struct Checked {
  std::string_view name;
  void (*check)(const Value&);
  std::string_view reason;
};

constexpr auto checked = std::to_array<Checked>({
    {"plugins", check_plugins,
     "Liger, Cut Cross Entropy, Kernels, Expert Parallel and SwanLab don't change the result. Other plugins are "
     "refused."},
    {"model_quantization_config", check_stored_format,
     "MXFP4 weights are always expanded as they are loaded. Other values than `Mxfp4Config` are refused."},
    {"model_quantization_config_kwargs", check_mxfp4_options, "MXFP4 weights are always expanded as they are loaded."},
    {"bnb_config_kwargs", check_nf4_options,
     "4 bits are always NF4 with double quantisation. Options that ask for anything else are refused."},
});

}  // namespace

void add_other_keys(std::vector<Key>& keys, Scope scope) {
  for (const Harmless& row : harmless) {
    if (row.scope == scope) keys.push_back({row.names, Role::no_effect, {.read = [](const Value&) {}}, row.reason});
  }
  for (const Checked& row : checked) {
    if (scope == top) keys.push_back({row.name, Role::no_effect, {.read = row.check}, row.reason});
  }
  for (const Unsupported& row : unsupported) {
    if (row.scope == scope) keys.push_back(refusal_of(row));
  }
}

}  // namespace ballast::config
