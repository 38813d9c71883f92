#include "trainer/plan/job.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "io/error.h"

namespace ballast {
namespace {

bool has_bf16(const RankHardware& rank) { return rank.processor->has_bf16(); }

NumberType choose_storage(const Config& config, const Hardware& hardware) {
  const bool on_cpu = hardware.kind == DeviceKind::cpu;
  const Precision asked = config.precision.value_or(on_cpu ? Precision::fp32 : Precision::bf16);
  if (asked == Precision::fp32) return NumberType::fp32;
  const bool any_bf16 = on_cpu || std::ranges::any_of(hardware.ranks, has_bf16);
  return asked == Precision::bf16 && any_bf16 ? NumberType::bf16 : NumberType::fp16;
}

}  // namespace

int64_t global_batch_of(const Config& config, int ranks) {
  const int64_t groups =
      ranks / config.tuning.context_parallel_size.value_or(1) / config.loop.tensor_parallel_size.value_or(1);
  return config.loop.global_batch_size.value_or(config.tuning.micro_batch_size.value_or(1) *
                                                config.loop.gradient_accumulation_steps * std::max<int64_t>(1, groups));
}

Job::Job(Config job_config, Architecture architecture, Hardware job_hardware, std::optional<Inference> only_forward)
    : config(std::move(job_config)),
      model(std::move(architecture)),
      hardware(std::move(job_hardware)),
      storage_type(choose_storage(config, hardware)),
      // Frozen weights lose nothing by staying in their files' narrower type.
      parameters(lay_out_parameters(model, config, storage_type,
                                    storage_type == NumberType::fp32 ? model.weight_type : storage_type)),
      inference(only_forward) {
  for (Segment& segment : parameters.segments) segment.trainable = segment.trainable && !inference;
  const int ranks = hardware.rank_count();
  check_list_length(config, "batch_shares", config.tuning.batch_shares.size(), ranks, false);
  check_list_length(config, "state_shares", config.tuning.state_shares.size(), ranks, false);
  config.loop.global_batch_size = global_batch_of(config, ranks);
  if (ranks > 1 && config.tuning.context_parallel_size.value_or(1) > 1 && !model.needs_whole_rows().empty())
    throw InputError(
        "{}: context_parallel_size: this model has {}, whose rows can't be shared between ranks yet. Remove the key, "
        "and set global_batch_size to {} to keep the same batch.",
        text_of(config.file), model.needs_whole_rows(), global_batch_size());
}

NumberType Job::compute_type(int rank) const {
  if (hardware.kind == DeviceKind::cpu) return NumberType::fp32;
  return storage_type == NumberType::bf16 && !has_bf16(hardware.ranks[rank]) ? NumberType::fp16 : storage_type;
}

bool Job::expands(Format format, int rank) const {
  return hardware.kind == DeviceKind::cpu ? format.quantization != Quantization::none : !format.is(compute_type(rank));
}

bool Job::rebalances() const {
  return hardware.rank_count() > 1 && config.tuning.batch_shares.empty() && !config.deterministic;
}

bool Job::scales_loss() const {
  for (int rank = 0; rank < hardware.rank_count(); ++rank)
    if (compute_type(rank) == NumberType::fp16) return true;
  return false;
}

bool Job::is_partial() const {
  return !config.lora &&
         (parameters.count(false) > 0 || !model.design().other_models.empty() || model.other_models_bytes > 0);
}

std::vector<std::string> Job::notices() const {
  std::vector<std::string> lines;
  if (hardware.kind == DeviceKind::cpu && storage_type != NumberType::fp32)
    lines.push_back("A CPU computes in fp32: only the weights are stored in " + std::string(name_of(storage_type)) +
                    ".");
  if (config.precision == Precision::bf16 && scales_loss())
    lines.emplace_back("A V100 has no bf16: it computes in fp16 instead, with a dynamic loss scale and fp32 masters.");
  if (model.design().overflows_fp16 && scales_loss())
    lines.emplace_back(
        "This family's activations are known to overflow fp16, which no loss scale can mend, so the run may stop at "
        "its first step. Set `bf16: false` and `fp16: false` to compute in fp32, which a V100 can do; or use `bf16: "
        "true` on GPUs that all have it.");
  if (const int64_t asked = config.tuning.context_parallel_size.value_or(1); hardware.rank_count() % asked != 0)
    lines.push_back(
        fmt::format("context_parallel_size is {}, which doesn't divide the {} ranks, so the last group has {}.", asked,
                    hardware.rank_count(), hardware.rank_count() % asked));
  const auto is_on_experts = [](const Segment& segment) {
    return std::ranges::any_of(segment.tensors,
                               [](const Tensor& it) { return it.is_adapter() && it.shape.size() == 3; });
  };
  if (config.lora && config.lora->target_linear && model.mixtures() > 0 &&
      std::ranges::none_of(parameters.segments, is_on_experts))
    lines.emplace_back(
        "The experts get no adapter, as they aren't linear modules. To adapt them too, add `lora_target_parameters: "
        "[experts.gate_up_proj, experts.down_proj]`.");
  if (!parameters.idle_patterns.empty())
    lines.push_back(
        fmt::format("These of unfrozen_parameters match no tensor of the text model, and have no effect: {}.{}",
                    fmt::join(parameters.idle_patterns, ", "),
                    model.design().tied_embeddings
                        ? fmt::format(" The head is tied, and is trained only as {}.", model.embedding_module())
                        : ""));
  return lines;
}

}  // namespace ballast
