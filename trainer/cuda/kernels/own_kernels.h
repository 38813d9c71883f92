#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "trainer/kernels/kernels.h"

namespace ballast::cuda {

// The levels of the compact number formats.
struct Levels {
  std::array<float, 16> nf4;
  std::array<float, 256> with_sign, without_sign;
};

// The kernels that Ballast writes itself, which are all but `matmul` and training's attention. They are queued on one
// stream.
class OwnKernels : public Kernels {
 public:
  // `levels` and `scratch` are in the device's memory. The scratch memory holds nothing from one call to the next.
  OwnKernels(cudaStream_t stream, const Levels* levels, Bytes scratch)
      : stream_(stream), levels_(levels), scratch_(scratch) {}

  void convert(ConstMatrix from, Matrix to) override;
  void dequantize(Quantization format, ConstBytes blocks, Matrix to) override;
  void add_bias(ConstMatrix bias, Matrix y) override;
  void add_bias_backward(ConstMatrix dy, Matrix d_bias) override;
  void gather_rows(ConstMatrix table, Indices indices, Matrix rows) override;
  void scatter_rows(ConstMatrix rows, Indices indices, Matrix table, int32_t skipped) override;
  void norm(ConstMatrix x, ConstMatrix weight, ConstMatrix bias, Matrix y, NormSpec spec) override;
  void norm_backward(ConstMatrix x, ConstMatrix weight, ConstMatrix dy, Matrix dx, Matrix d_weight, Matrix d_bias,
                     NormSpec spec) override;
  void rotate(Matrix heads, ConstMatrix table, Indices positions, RotarySpec spec) override;
  void activate(ConstMatrix gate, ConstMatrix up, Matrix y, Activation activation) override;
  void activate_backward(Matrix gate, Matrix up, Matrix dy, Activation activation) override;
  void add_noise(Indices token_keys, Matrix y, NoiseSpec spec) override;
  void dropout(ConstMatrix x, Indices token_keys, Matrix y, DropoutSpec spec) override;
  void scale(ConstMatrix x, Matrix y, float factor, Write write) override;
  void attention_to_cache(ConstMatrix q, ConstMatrix keys, ConstMatrix values, Indices places, Matrix y,
                          Matrix log_sums, const CacheSpec& spec) override;
  void capped_softmax(ConstMatrix scores, Indices positions, ConstMatrix d_weights, Matrix weights, Matrix d_scores,
                      SoftmaxSpec spec) override;
  void fill(Matrix y, float value) override;
  void scale_runs(ConstMatrix x, ConstMatrix factors, Matrix y, RunSpec spec) override;
  void multiply(ConstMatrix x, ConstMatrix factors, Matrix y, Write write) override;
  void inverse_root(ConstMatrix x, Matrix y) override;
  void dot_runs(ConstMatrix a, ConstMatrix b, Matrix dots) override;
  void weigh_sinks(Matrix log_sums, ConstMatrix sinks, Matrix kept, Matrix lost) override;
  void route(ConstMatrix logits, ConstMatrix scales, std::span<int32_t> choices, Matrix weights, Matrix shares,
             RouteSpec spec) override;
  void route_backward(ConstMatrix logits, ConstMatrix scales, Indices choices, ConstMatrix d_weights, ConstMatrix pulls,
                      Matrix d_logits, Matrix d_scales, RouteSpec spec) override;
  void sort_choices(Indices choices, int32_t first_expert, std::span<int32_t> places,
                    std::span<int32_t> edges) override;
  void spread_rows(ConstMatrix x, Indices places, Matrix sorted) override;
  void collect_rows(ConstMatrix sorted, Indices places, Matrix y, Write write) override;
  void multiply_by_experts(ConstMatrix a, ConstMatrix b, Matrix c, Indices edges, Product product) override;
  void activate_pairs(ConstMatrix pairs, Matrix y) override;
  void activate_pairs_backward(Matrix pairs, ConstMatrix dy) override;
  void convolve(ConstMatrix x, ConstMatrix taps, Indices positions, Matrix y) override;
  void convolve_backward(ConstMatrix x, ConstMatrix taps, Indices positions, ConstMatrix dy, Matrix dx,
                         Matrix d_taps) override;
  void delta_gates(ConstMatrix inputs, ConstMatrix log_rates, Indices positions, Matrix gates) override;
  void delta_gates_backward(ConstMatrix inputs, ConstMatrix log_rates, Matrix d_gates, Matrix d_log_rates) override;
  void delta_rule(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix gates, Matrix states, Matrix residuals,
                  Matrix y, DeltaSpec spec) override;
  void delta_rule_backward(ConstMatrix q, ConstMatrix k, ConstMatrix gates, ConstMatrix residuals, ConstMatrix dy,
                           Matrix dq, Matrix dk, Matrix dv, Matrix d_gates, Bytes workspace, DeltaSpec spec) override;
  void cross_entropy(ConstMatrix logits, Indices targets, std::span<const float> weights, Matrix d_logits,
                     std::span<float> losses, std::span<double> totals, LossSpec spec) override;
  void sum_squares(ConstMatrix x, std::span<double> total) override;
  void adamw(std::span<const float> gradient, std::span<float> weights, std::span<float> first, std::span<float> second,
             Matrix copy, AdamWSpec spec) override;
  void adamw_8bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                  std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales, Matrix copy,
                  AdamWSpec spec) override;
  void adamw_4bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                  std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales, Matrix copy,
                  AdamWSpec spec) override;
  void factored_sums(std::span<const float> gradient, std::span<float> sums, FactoredSpec spec) override;
  void factored_norm(std::span<const float> gradient, std::span<const float> factors, std::span<double> total,
                     FactoredSpec spec) override;
  void factored_update(std::span<const float> gradient, std::span<const float> factors, std::span<float> weights,
                       Matrix copy, FactoredSpec spec, float decay, float step_size) override;

 protected:
  // Copies a matrix into the top left corner of one of the same type, and fills the rest of that with zeros.
  void pad(ConstMatrix from, Matrix to);
  Bytes scratch() const { return scratch_; }

 private:
  cudaStream_t stream_;
  const Levels* levels_;
  Bytes scratch_;
};

}  // namespace ballast::cuda
