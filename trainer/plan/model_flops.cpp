#include "trainer/plan/model_flops.h"

namespace ballast {
namespace {

// A weight is multiplied and added going forward, for its input's gradient, and for its own if it is trained.
double flops_of(const Parameters& parameters, const LinearTensors& linear) {
  int64_t flops = 0;
  for (const TensorId id : {linear.weight, linear.lora_a, linear.lora_b})
    if (id) flops += parameters[id].elements() * (parameters.segments[id.segment].trainable ? 6 : 4);
  return static_cast<double>(flops);
}

}  // namespace

ModelFlops::ModelFlops(const Job& job)
    : each_label_(flops_of(job.parameters, job.parameters.head)),
      each_pair_(static_cast<double>(12 * job.model.layers * job.model.heads * job.model.head_size)),
      window_(job.model.window) {
  for (const BlockTensors& block : job.parameters.blocks)
    for (const LinearTensors* linear : block.projections.all()) each_token_ += flops_of(job.parameters, *linear);
}

double ModelFlops::of_sample(int64_t tokens) const {
  const int64_t seen = std::min(tokens, window_.value_or(tokens));
  const int64_t pairs = seen * (seen + 1) / 2 + (tokens - seen) * seen;
  return each_token_ * static_cast<double>(tokens) + each_pair_ * static_cast<double>(pairs);
}

}  // namespace ballast
