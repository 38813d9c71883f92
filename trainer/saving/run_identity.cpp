#include "trainer/saving/run_identity.h"

#include <random>

#include "checkpoint/base_model.h"
#include "trainer/model/adapter.h"
#include "trainer/model/adapter_variants.h"
#include "trainer/model/parameter_adapters.h"

namespace ballast {
namespace {

std::map<std::string, std::string> settings_of(const Inputs& inputs) {
  std::map<std::string, std::string> settings = result_settings(inputs.job.config);
  settings[checkpoint::model_config_setting] = checkpoint::model_config_hash(inputs.job.model);
  if (!inputs.adapter_checksum.empty()) settings["the reference's weights in lora_model_dir"] = inputs.adapter_checksum;
  return settings;
}

}  // namespace

checkpoint::RunInfo describe_run(const Inputs& inputs) {
  const Job& job = inputs.job;
  const Config& config = job.config;
  std::random_device random;
  checkpoint::RunInfo run{.id = fmt::format("{:08x}{:08x}", random(), random()),
                          .base_model = config.base_model,
                          .base_revision = config.revision_of_model,
                          .base_fingerprint = inputs.base_fingerprint,
                          .base_type = job.model.weight_type,
                          .data_fingerprint = inputs.data.fingerprint,
                          .global_batch_size = job.global_batch_size(),
                          .settings = settings_of(inputs),
                          .rules = config.data.rules};
  run.base_checksums = inputs.base_checksums;
  run.is_partial = job.is_partial();
  run.file_layout = job.model.file_layout;
  run.data_files = inputs.data.files;
  run.reset_rows = rows_to_reset(job.model, config);
  if (config.quantization != Quantization::none)
    run.base_quantization = config.quantization == Quantization::nf4 ? "nf4" : "int8";
  if (const auto& lora = config.lora)
    run.adapter = {lora->rank,
                   lora->alpha,
                   lora->dropout,
                   lora->rank_stabilized,
                   peft_targets(job.model, adapted_modules(job.model, config)),
                   peft_saved_modules(job.model, config)};
  for (const auto& [name, rank] : adapted_parameters(job.model, config)) run.adapter->target_parameters.push_back(name);
  for (const auto& [module, shape] : adapter_shapes(job.model, config)) {
    run.adapter->has_magnitudes = config.lora->has_magnitudes;
    if (shape.rank != config.lora->rank) run.adapter->ranks[module] = shape.rank;
    if (shape.alpha != config.lora->alpha) run.adapter->alphas[module] = shape.alpha;
  }
  if (run.adapter) run.adapter->trained_tokens = trained_tokens(job.model, config);
  for (const Segment& segment : job.parameters.segments)
    for (const Tensor& tensor : segment.tensors)
      if (segment.trainable) run.tensors.push_back({tensor.name, tensor.shape});
  return run;
}

}  // namespace ballast
