#pragma once

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "trainer/kernels/gpu/attention.h"
#include "trainer/kernels/gpu/element_bodies.h"
#include "trainer/kernels/gpu/optimizer_bodies.h"
#include "trainer/kernels/gpu/sum_bodies.h"
#include "trainer/plan/limits.h"

namespace ballast::gpu {

// The arguments of a BLAS product, whose matrices are column-major.
struct BlasProduct {
  struct Operand {
    const void* data;
    NumberType type;
    int leading;
    bool transposed;
  };
  int m, n, k;
  float alpha, beta;
  Operand a, b;
  void* c;
  NumberType c_type;
  int c_leading;
};

// What the kernels keep in the device's memory.
struct Resident {
  static Levels levels() { return {nf4_levels, signed_levels(), unsigned_levels()}; }

  const Levels* levels_there;
  Bytes partial_sums;
};

// The kernels of a GPU, on anything that can run their bodies and a BLAS product, in order:
//   launcher.each(rows, columns, body), launcher.teams(count, body), launcher.multiply(BlasProduct)
template <typename Launcher>
class GpuKernels final : public Kernels {
 public:
  GpuKernels(Launcher launcher, Resident resident, PackedAttention attention)
      : launcher_(std::move(launcher)), resident_(resident), attention_(attention) {}

  void convert(ConstMatrix from, Matrix to) override { each(to, Convert{from, to}); }

  void dequantize(Quantization format, ConstBytes blocks, Matrix to) override {
    if (format == Quantization::nf4) {
      each(to, ExpandNf4{as_span<const Nf4Block>(blocks).data(), resident_.levels_there, to});
    } else {
      each(to, ExpandInt8{as_span<const Int8Block>(blocks).data(), to});
    }
  }

  // A row-major matrix is its own transpose in column-major order, so the operands change places.
  void matmul(ConstMatrix a, ConstMatrix b, Matrix c, Product product) override {
    const int64_t depth = product.transpose_a ? a.rows : a.columns;
    if (depth == 0 && product.write == Write::replace) each(c, Zero{c});
    if (depth == 0 || c.empty()) return;
    launcher_.multiply({.m = to_int(c.columns),
                        .n = to_int(c.rows),
                        .k = to_int(depth),
                        .alpha = product.scale,
                        .beta = product.write == Write::add ? 1.0F : 0.0F,
                        .a = {b.data, b.type, to_int(b.stride), product.transpose_b},
                        .b = {a.data, a.type, to_int(a.stride), product.transpose_a},
                        .c = c.data,
                        .c_type = c.type,
                        .c_leading = to_int(c.stride)});
  }

  void add_bias(ConstMatrix bias, Matrix y) override { each(y, AddBias{bias, y}); }
  void add_bias_backward(ConstMatrix dy, Matrix d_bias) override { add_column_sums(Element{dy}, dy.rows, d_bias); }

  void gather_rows(ConstMatrix table, Indices indices, Matrix rows) override {
    each(rows, GatherRows{table, indices.data(), rows});
  }
  void scatter_rows(ConstMatrix rows, Indices indices, Matrix table, int32_t skipped) override {
    each(ScatterRows::groups, table.empty() ? 0 : table.columns, ScatterRows{rows, indices.data(), table, skipped});
  }

  void norm(ConstMatrix x, ConstMatrix weight, ConstMatrix bias, Matrix y, NormSpec spec) override {
    teams(x.rows, Norm{x, weight, bias, y, spec});
  }
  void norm_backward(ConstMatrix x, ConstMatrix weight, ConstMatrix dy, Matrix dx, Matrix d_weight, Matrix d_bias,
                     NormSpec spec) override {
    const Matrix parts = d_weight.empty() ? Matrix() : partial_rows(x.rows, x.columns);
    const int64_t count = d_weight.empty() ? x.rows : parts.rows;
    teams(count, NormBackward{x, weight, dy, dx, parts, count, spec});
    each(d_weight, SumColumns<Element>{{parts}, parts.rows, d_weight, Write::add});
    add_bias_backward(dy, d_bias);
  }

  void rotate(Matrix heads, ConstMatrix table, Indices positions, RotarySpec spec) override {
    each(heads.rows, heads.columns / spec.head_size * (table.columns / 2),
         Rotate{heads, table, positions.data(), spec});
  }
  void activate(ConstMatrix gate, ConstMatrix up, Matrix y, Activation activation) override {
    each(y, Activate{activation == Activation::swiglu ? gate : ConstMatrix(), up, y, Gate::of(activation)});
  }
  void activate_backward(Matrix gate, Matrix up, ConstMatrix dy, Activation activation) override {
    each(up, ActivateBackward{activation == Activation::swiglu ? gate : Matrix(), up, dy, Gate::of(activation)});
  }
  void dropout(ConstMatrix x, Indices token_keys, Matrix y, DropoutSpec spec) override {
    each(y, Dropout{x, token_keys.data(), y, spec});
  }

  void attention(ConstMatrix q, ConstMatrix k, ConstMatrix v, Matrix y, Matrix log_sums, Bytes workspace,
                 const AttentionSpec& spec) override {
    attention_.forward(q, k, v, y, log_sums, workspace, spec);
  }
  void attention_backward(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix y, ConstMatrix log_sums,
                          ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Bytes workspace,
                          const AttentionSpec& spec) override {
    attention_.backward(q, k, v, y, log_sums, dy, dq, dk, dv, workspace, spec);
  }

  void cross_entropy(ConstMatrix logits, Indices targets, Matrix d_logits, std::span<double> totals,
                     float scale) override {
    double* results = partial_totals(2 * logits.rows);
    teams(logits.rows, CrossEntropy{logits, targets.data(), d_logits, results, scale});
    teams(2, AddToTotals{results, logits.rows, totals.data()});
  }
  void sum_squares(ConstMatrix x, std::span<double> total) override {
    add_to_total(Squared<Element>{{x}}, x.rows, x.columns, total);
  }

  void adamw(std::span<const float> gradient, std::span<float> weights, std::span<float> first, std::span<float> second,
             Matrix copy, AdamWSpec spec) override {
    each(1, std::ssize(weights), AdamW{gradient.data(), {weights.data(), copy}, first.data(), second.data(), spec});
  }
  void adamw_8bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                  std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales, Matrix copy,
                  AdamWSpec spec) override {
    teams(std::ssize(first_scales),
          AdamW8Bit{gradient.data(), Weights{weights.data(), copy}, first.data(), second.data(), first_scales.data(),
                    second_scales.data(), std::ssize(weights), resident_.levels_there, spec});
  }

  void factored_sums(std::span<const float> gradient, std::span<float> sums, FactoredSpec spec) override {
    if (gradient.empty()) return;
    const GradientRows run{gradient.data(), std::ssize(gradient), spec.first % spec.columns, spec};
    const int64_t rows = divide_up(run.first_column + run.count, spec.columns);
    const Squared<GradientRows> squares{run};
    teams(rows,
          SumRows<Squared<GradientRows>>{squares, spec.columns, slice(sums, spec.first / spec.columns, rows).data()});
    add_column_sums(squares, rows, {std::as_writable_bytes(slice(sums, spec.rows, spec.columns)), NumberType::fp32});
  }
  void factored_norm(std::span<const float> gradient, std::span<const float> factors, std::span<double> total,
                     FactoredSpec spec) override {
    add_to_total(Squared<FactoredChange>{{gradient.data(), factors.data(), spec}}, 1, std::ssize(gradient), total);
  }
  void factored_update(std::span<const float> gradient, std::span<const float> factors, std::span<float> weights,
                       Matrix copy, FactoredSpec spec, float decay, float step_size) override {
    each(1, std::ssize(weights),
         FactoredUpdate{{gradient.data(), factors.data(), spec}, {weights.data(), copy}, decay, step_size});
  }

 private:
  static constexpr int64_t most_parts = 512;  // enough teams to fill a GPU

  static int to_int(int64_t size) {
    if (size > std::numeric_limits<int>::max()) throw std::length_error("a matrix is too long for BLAS");
    return static_cast<int>(size);
  }

  void each(int64_t rows, int64_t columns, const auto& body) {
    if (rows > 0 && columns > 0) launcher_.each(rows, columns, body);
  }
  void each(ConstMatrix shape, const auto& body) { each(shape.rows, shape.columns, body); }
  void teams(int64_t count, const auto& body) {
    if (count > 0) launcher_.teams(count, body);
  }

  double* partial_totals(int64_t count) const {
    return slice(as_span<double>(resident_.partial_sums), 0, count).data();
  }

  // As many of the wanted rows as fit.
  Matrix partial_rows(int64_t wanted, int64_t columns) const {
    const int64_t room = std::max<int64_t>(1, std::ssize(as_span<float>(resident_.partial_sums)) / columns);
    return {resident_.partial_sums, NumberType::fp32, std::min({wanted, room, most_parts}), columns};
  }

  template <typename Value>
  void add_column_sums(Value value, int64_t rows, Matrix sums) {
    if (sums.empty()) return;
    const Matrix parts = partial_rows(divide_up(rows, 16), sums.columns);
    each(parts, SumColumns<Value>{value, rows, parts, Write::replace});
    each(sums, SumColumns<Element>{{parts}, parts.rows, sums, Write::add});
  }

  template <typename Value>
  void add_to_total(Value value, int64_t rows, int64_t columns, std::span<double> total) {
    const int64_t count = std::min(most_parts, rows * divide_up(columns, SumPieces<Value>::piece));
    teams(count, SumPieces<Value>{value, rows, columns, count, partial_totals(count)});
    teams(1, AddToTotals{partial_totals(count), count, total.data()});
  }

  Launcher launcher_;
  Resident resident_;
  PackedAttention attention_;
};

}  // namespace ballast::gpu
