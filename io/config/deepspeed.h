#pragma once

#include "io/config/reading.h"

// Reads the DeepSpeed config that a job's `deepspeed` key gives, and translates it into the job's own keys.
namespace ballast::config {

// The settings of a DeepSpeed config that Ballast honours. An empty member was "auto", or absent.
struct DeepSpeed {
  enum class Scheduler { warmup, warmup_decay };
  enum class Offload { none, cpu, nvme };

  Auto<int64_t> global_batch_size, micro_batch_size, gradient_accumulation_steps, stage;
  Auto<double> gradient_clipping;
  Auto<bool> fp16, bf16;
  std::optional<Offload> offload_optimizer, offload_parameters;
  std::string optimizer_folder, parameters_folder;
  std::optional<int> optimizer;
  Auto<double> learning_rate, epsilon, weight_decay;
  std::vector<double> betas;
  std::optional<Scheduler> scheduler;
  Auto<double> warmup_min_lr, warmup_max_lr;
  Auto<int64_t> warmup_steps, total_steps;
  std::optional<OptimizerConfig::Warmup> warmup_type;
};

// The table of a DeepSpeed config's keys. Its bindings refer to `settings`.
Keys deepspeed_keys(DeepSpeed& settings);

// `source` is the value of `deepspeed`: a file's path, or the settings themselves. Each setting is copied to the job's
// key of the same meaning. If the job's YAML gives that key another value, a problem that shows both is added to
// `reading`. But for sharding and offloading, which don't affect the result, the YAML's value wins.
void apply_deepspeed(const Value& source, Draft& draft, Reading& reading);

}  // namespace ballast::config
