#pragma once

#include "io/config/reading.h"

// A DeepSpeed config, which is folded into the keys of the YAML that names it.
namespace ballast::config {

// What is empty is "auto", or absent.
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

Keys deepspeed_keys(DeepSpeed& settings);

// `source` is the value of `deepspeed`: a file's path, or the settings themselves. Each gives the YAML's key of that
// meaning its value. If the YAML has another, that is a problem, which shows both.
void apply_deepspeed(const Value& source, Draft& draft, Reading& reading);

}  // namespace ballast::config
