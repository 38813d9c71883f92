#pragma once

#include <string_view>

#include "trainer/kernels/kernels.h"

namespace ballast {

// The memory of a kernel's operand.
struct Access {
  ConstBytes bytes;
  bool writes;
};

template <typename T>
Access access_of(std::span<T> operand) {
  return {std::as_bytes(operand), !std::is_const_v<T>};
}

template <typename Byte>
Access access_of(MatrixView<Byte> operand) {
  return access_of(operand.bytes());
}

template <typename Setting>
Access access_of(const Setting& /*setting*/) {
  return {};
}

// Hands every kernel to one function of Derived: forward(its name, its member of Kernels, its operands...).
template <typename Derived>
class Forwarding : public Kernels {
 public:
  void convert(ConstMatrix from, Matrix to) override { self().forward("convert", &Kernels::convert, from, to); }
  void dequantize(Quantization format, ConstBytes blocks, Matrix to) override {
    self().forward("dequantize", &Kernels::dequantize, format, blocks, to);
  }
  void matmul(ConstMatrix a, ConstMatrix b, Matrix c, Product product) override {
    self().forward("matmul", &Kernels::matmul, a, b, c, product);
  }
  void scale(ConstMatrix x, Matrix y, float factor, Write write) override {
    self().forward("scale", &Kernels::scale, x, y, factor, write);
  }
  void add_bias(ConstMatrix bias, Matrix y) override { self().forward("add_bias", &Kernels::add_bias, bias, y); }
  void add_bias_backward(ConstMatrix dy, Matrix d_bias) override {
    self().forward("add_bias_backward", &Kernels::add_bias_backward, dy, d_bias);
  }
  void gather_rows(ConstMatrix table, Indices indices, Matrix rows) override {
    self().forward("gather_rows", &Kernels::gather_rows, table, indices, rows);
  }
  void scatter_rows(ConstMatrix rows, Indices indices, Matrix table, int32_t skipped) override {
    self().forward("scatter_rows", &Kernels::scatter_rows, rows, indices, table, skipped);
  }
  void norm(ConstMatrix x, ConstMatrix weight, ConstMatrix bias, Matrix y, NormSpec spec) override {
    self().forward("norm", &Kernels::norm, x, weight, bias, y, spec);
  }
  void norm_backward(ConstMatrix x, ConstMatrix weight, ConstMatrix dy, Matrix dx, Matrix d_weight, Matrix d_bias,
                     NormSpec spec) override {
    self().forward("norm_backward", &Kernels::norm_backward, x, weight, dy, dx, d_weight, d_bias, spec);
  }
  void rotate(Matrix heads, ConstMatrix table, Indices positions, RotarySpec spec) override {
    self().forward("rotate", &Kernels::rotate, heads, table, positions, spec);
  }
  void activate(ConstMatrix gate, ConstMatrix up, Matrix y, Activation activation) override {
    self().forward("activate", &Kernels::activate, gate, up, y, activation);
  }
  void activate_backward(Matrix gate, Matrix up, Matrix dy, Activation activation) override {
    self().forward("activate_backward", &Kernels::activate_backward, gate, up, dy, activation);
  }
  void add_noise(Indices token_keys, Matrix y, NoiseSpec spec) override {
    self().forward("add_noise", &Kernels::add_noise, token_keys, y, spec);
  }
  void dropout(ConstMatrix x, Indices token_keys, Matrix y, DropoutSpec spec) override {
    self().forward("dropout", &Kernels::dropout, x, token_keys, y, spec);
  }
  void attention(ConstMatrix q, ConstMatrix k, ConstMatrix v, Matrix y, Matrix log_sums, Bytes workspace,
                 const AttentionSpec& spec) override {
    self().forward("attention", &Kernels::attention, q, k, v, y, log_sums, workspace, spec);
  }
  void attention_backward(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix y, ConstMatrix log_sums,
                          ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Bytes workspace,
                          const AttentionSpec& spec) override {
    self().forward("attention_backward", &Kernels::attention_backward, q, k, v, y, log_sums, dy, dq, dk, dv, workspace,
                   spec);
  }
  void attention_to_cache(ConstMatrix q, ConstMatrix keys, ConstMatrix values, Indices places, Matrix y,
                          Matrix log_sums, const CacheSpec& spec) override {
    self().forward("attention_to_cache", &Kernels::attention_to_cache, q, keys, values, places, y, log_sums, spec);
  }
  void capped_softmax(ConstMatrix scores, Indices positions, ConstMatrix d_weights, Matrix weights, Matrix d_scores,
                      SoftmaxSpec spec) override {
    self().forward("capped_softmax", &Kernels::capped_softmax, scores, positions, d_weights, weights, d_scores, spec);
  }
  void fill(Matrix y, float value) override { self().forward("fill", &Kernels::fill, y, value); }
  void scale_runs(ConstMatrix x, ConstMatrix factors, Matrix y, RunSpec spec) override {
    self().forward("scale_runs", &Kernels::scale_runs, x, factors, y, spec);
  }
  void multiply(ConstMatrix x, ConstMatrix factors, Matrix y, Write write) override {
    self().forward("multiply", &Kernels::multiply, x, factors, y, write);
  }
  void inverse_root(ConstMatrix x, Matrix y) override { self().forward("inverse_root", &Kernels::inverse_root, x, y); }
  void dot_runs(ConstMatrix a, ConstMatrix b, Matrix dots) override {
    self().forward("dot_runs", &Kernels::dot_runs, a, b, dots);
  }
  void weigh_sinks(Matrix log_sums, ConstMatrix sinks, Matrix kept, Matrix lost) override {
    self().forward("weigh_sinks", &Kernels::weigh_sinks, log_sums, sinks, kept, lost);
  }
  void route(ConstMatrix logits, ConstMatrix scales, std::span<int32_t> choices, Matrix weights, Matrix shares,
             RouteSpec spec) override {
    self().forward("route", &Kernels::route, logits, scales, choices, weights, shares, spec);
  }
  void route_backward(ConstMatrix logits, ConstMatrix scales, Indices choices, ConstMatrix d_weights, ConstMatrix pulls,
                      Matrix d_logits, Matrix d_scales, RouteSpec spec) override {
    self().forward("route_backward", &Kernels::route_backward, logits, scales, choices, d_weights, pulls, d_logits,
                   d_scales, spec);
  }
  void sort_choices(Indices choices, int32_t first_expert, std::span<int32_t> places,
                    std::span<int32_t> edges) override {
    self().forward("sort_choices", &Kernels::sort_choices, choices, first_expert, places, edges);
  }
  void spread_rows(ConstMatrix x, Indices places, Matrix sorted) override {
    self().forward("spread_rows", &Kernels::spread_rows, x, places, sorted);
  }
  void collect_rows(ConstMatrix sorted, Indices places, Matrix y, Write write) override {
    self().forward("collect_rows", &Kernels::collect_rows, sorted, places, y, write);
  }
  void multiply_by_experts(ConstMatrix a, ConstMatrix b, Matrix c, Indices edges, Product product) override {
    self().forward("multiply_by_experts", &Kernels::multiply_by_experts, a, b, c, edges, product);
  }
  void activate_pairs(ConstMatrix pairs, Matrix y) override {
    self().forward("activate_pairs", &Kernels::activate_pairs, pairs, y);
  }
  void activate_pairs_backward(Matrix pairs, ConstMatrix dy) override {
    self().forward("activate_pairs_backward", &Kernels::activate_pairs_backward, pairs, dy);
  }
  void convolve(ConstMatrix x, ConstMatrix taps, Indices positions, Matrix y) override {
    self().forward("convolve", &Kernels::convolve, x, taps, positions, y);
  }
  void convolve_backward(ConstMatrix x, ConstMatrix taps, Indices positions, ConstMatrix dy, Matrix dx,
                         Matrix d_taps) override {
    self().forward("convolve_backward", &Kernels::convolve_backward, x, taps, positions, dy, dx, d_taps);
  }
  void delta_gates(ConstMatrix inputs, ConstMatrix log_rates, Indices positions, Matrix gates) override {
    self().forward("delta_gates", &Kernels::delta_gates, inputs, log_rates, positions, gates);
  }
  void delta_gates_backward(ConstMatrix inputs, ConstMatrix log_rates, Matrix d_gates, Matrix d_log_rates) override {
    self().forward("delta_gates_backward", &Kernels::delta_gates_backward, inputs, log_rates, d_gates, d_log_rates);
  }
  void delta_rule(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix gates, Matrix states, Matrix residuals,
                  Matrix y, DeltaSpec spec) override {
    self().forward("delta_rule", &Kernels::delta_rule, q, k, v, gates, states, residuals, y, spec);
  }
  void delta_rule_backward(ConstMatrix q, ConstMatrix k, ConstMatrix gates, ConstMatrix residuals, ConstMatrix dy,
                           Matrix dq, Matrix dk, Matrix dv, Matrix d_gates, Bytes workspace, DeltaSpec spec) override {
    self().forward("delta_rule_backward", &Kernels::delta_rule_backward, q, k, gates, residuals, dy, dq, dk, dv,
                   d_gates, workspace, spec);
  }
  void cross_entropy(ConstMatrix logits, Indices targets, std::span<const float> weights, Matrix d_logits,
                     std::span<float> losses, std::span<double> totals, LossSpec spec) override {
    self().forward("cross_entropy", &Kernels::cross_entropy, logits, targets, weights, d_logits, losses, totals, spec);
  }
  void sum_squares(ConstMatrix x, std::span<double> total) override {
    self().forward("sum_squares", &Kernels::sum_squares, x, total);
  }
  void adamw(std::span<const float> gradient, std::span<float> weights, std::span<float> first, std::span<float> second,
             Matrix copy, AdamWSpec spec) override {
    self().forward("adamw", &Kernels::adamw, gradient, weights, first, second, copy, spec);
  }
  void adamw_8bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                  std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales, Matrix copy,
                  AdamWSpec spec) override {
    self().forward("adamw_8bit", &Kernels::adamw_8bit, gradient, weights, first, first_scales, second, second_scales,
                   copy, spec);
  }
  void adamw_4bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                  std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales, Matrix copy,
                  AdamWSpec spec) override {
    self().forward("adamw_4bit", &Kernels::adamw_4bit, gradient, weights, first, first_scales, second, second_scales,
                   copy, spec);
  }
  void factored_sums(std::span<const float> gradient, std::span<float> sums, FactoredSpec spec) override {
    self().forward("factored_sums", &Kernels::factored_sums, gradient, sums, spec);
  }
  void factored_norm(std::span<const float> gradient, std::span<const float> factors, std::span<double> total,
                     FactoredSpec spec) override {
    self().forward("factored_norm", &Kernels::factored_norm, gradient, factors, total, spec);
  }
  void factored_update(std::span<const float> gradient, std::span<const float> factors, std::span<float> weights,
                       Matrix copy, FactoredSpec spec, float decay, float step_size) override {
    self().forward("factored_update", &Kernels::factored_update, gradient, factors, weights, copy, spec, decay,
                   step_size);
  }

 private:
  friend Derived;
  Forwarding() = default;
  Derived& self() { return static_cast<Derived&>(*this); }
};

}  // namespace ballast
