#include "trainer/layers/expert_linear.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "io/weights/quantized.h"

namespace ballast {
namespace {

// The weights are the product's second factor, and are expanded a run of experts at a time if need be.
void multiply(const Pass& pass, SortedRows rows, ConstMatrix x, const Weight& weight, Matrix y, Product product) {
  if (!weight.expands) {
    pass.kernels().multiply_by_experts(x, weight.values(), y, rows.edges, product);
    return;
  }
  const int64_t experts = std::ssize(rows.edges) - 1;
  const int64_t rows_each = weight.rows / experts;
  const int64_t most = experts_expanded_at_once(experts, rows_each * weight.columns);
  for (int64_t first = 0; first < experts; first += most) {
    const int64_t count = std::min(most, experts - first);
    const Matrix expanded(pass.workplace().expansion, x.type, count * rows_each, weight.columns);
    if (weight.quantization == Quantization::none) {
      pass.kernels().convert(weight.values().row_range(first * rows_each, expanded.rows), expanded);
    } else {
      const bool is_nf4 = weight.quantization == Quantization::nf4;
      const auto bytes_of = [&](int64_t whole_experts) {
        const int64_t block = is_nf4 ? Nf4Block::elements : Int8Block::elements;
        return (whole_experts * rows_each * weight.columns + block - 1) / block *
               static_cast<int64_t>(is_nf4 ? sizeof(Nf4Block) : sizeof(Int8Block));
      };
      pass.kernels().dequantize(weight.quantization, slice(weight.bytes, bytes_of(first), bytes_of(count)), expanded);
    }
    pass.kernels().multiply_by_experts(x, expanded, y, slice(rows.edges, first, count + 1), product);
  }
}

// Of left' right, for each expert.
void add_gradient(const Pass& pass, SortedRows rows, ConstMatrix left, ConstMatrix right, const Weight& weight,
                  float scale = 1) {
  if (!weight.gradient.empty())
    pass.kernels().multiply_by_experts(left, right, weight.gradient, rows.edges,
                                       {.transpose_a = true, .scale = scale, .write = weight.write});
}

Matrix by_row(Matrix by_token, SortedRows rows) {
  return reshaped(by_token, by_token.rows * by_token.columns / rows.count);
}

}  // namespace

// A run starts at the edge of a block of any quantised format.
int64_t experts_expanded_at_once(int64_t experts, int64_t elements_each) {
  constexpr int64_t wanted_elements = int64_t{1} << 26;
  const int64_t step = Nf4Block::elements / std::gcd(elements_each, Nf4Block::elements);
  return std::min(experts, std::max(step, wanted_elements / elements_each / step * step));
}

ExpertLinear::ExpertLinear(Declarations declarations, const ExpertShape& shape, const std::string& name, int64_t inputs,
                           int64_t outputs)
    : is_transposed_(shape.is_transposed) {
  using Kind = DeclaredTensor::Kind;
  const std::vector<int64_t> sizes{shape.experts, is_transposed_ ? inputs : outputs, is_transposed_ ? outputs : inputs};
  BufferShape low_rank{.columns = shape.rows_each, .need = BufferShape::Need::for_each_adapter};
  for (const ExpertGroup& group : shape.groups) {
    weights_.push_back(declarations.tensor({name, sizes, Kind::experts, group, is_transposed_}));
    if (shape.has_bias)
      biases_.push_back(declarations.tensor({name + "_bias", {shape.experts, outputs}, Kind::expert_bias, group}));
    low_rank.product =
        declarations.product({weights_.back()}, static_cast<double>(shape.chosen) / static_cast<double>(shape.experts));
  }
  low_rank_ = declarations.saved(low_rank);
  d_low_rank_ = declarations.scratch(low_rank);
}

void ExpertLinear::forward(const Pass& pass, SortedRows rows, ConstMatrix x, ConstMatrix bias_factors, Matrix y) const {
  const Weights& own = weights(pass);
  Write write = Write::replace;
  if (own.lora_a.rows > 0) {
    const Matrix low = by_row(pass[low_rank_], rows);
    multiply(pass, rows, x, own.lora_a, low, {.transpose_b = true});
    multiply(pass, rows, low, own.lora_b, y,
             {.transpose_b = true, .scale = weights(pass).lora_scale, .write = std::exchange(write, Write::add)});
  }
  if (!biases_.empty()) multiply(pass, rows, bias_factors, bias(pass), y, {.write = std::exchange(write, Write::add)});
  multiply(pass, rows, x, own.base, y, {.transpose_b = !is_transposed_, .write = write});
}

void ExpertLinear::start_backward(const Pass& pass, SortedRows rows, ConstMatrix dy) const {
  if (const Weight& b = weights(pass).lora_b; b.rows > 0)
    multiply(pass, rows, dy, b, by_row(pass[d_low_rank_], rows), {.scale = weights(pass).lora_scale});
}

void ExpertLinear::find_input_gradient(const Pass& pass, SortedRows rows, ConstMatrix dy, Matrix dx) const {
  const Weights& own = weights(pass);
  const bool is_adapted = own.lora_a.rows > 0;
  if (is_adapted) multiply(pass, rows, by_row(pass[d_low_rank_], rows), own.lora_a, dx, {});
  multiply(pass, rows, dy, own.base, dx,
           {.transpose_b = is_transposed_, .write = is_adapted ? Write::add : Write::replace});
}

void ExpertLinear::add_bias_factors_gradient(const Pass& pass, SortedRows rows, ConstMatrix dy,
                                             Matrix d_bias_factors) const {
  if (!biases_.empty())
    multiply(pass, rows, dy, bias(pass), d_bias_factors, {.transpose_b = true, .write = Write::add});
}

void ExpertLinear::add_weights_gradients(const Pass& pass, SortedRows rows, ConstMatrix x, ConstMatrix bias_factors,
                                         ConstMatrix dy) const {
  Weights& own = weights(pass);
  if (own.lora_a.rows > 0) {
    const Matrix low = by_row(pass[low_rank_], rows);
    if (pass.is_stale()) multiply(pass, rows, x, own.lora_a, low, {.transpose_b = true});
    add_gradient(pass, rows, by_row(pass[d_low_rank_], rows), x, own.lora_a);
    add_gradient(pass, rows, dy, low, own.lora_b, weights(pass).lora_scale);
  }
  add_gradient(pass, rows, bias_factors, dy, bias(pass));
  add_gradient(pass, rows, is_transposed_ ? x : dy, is_transposed_ ? dy : x, own.base);
  own.base.write = Write::add;
}

bool ExpertLinear::is_trained(const Pass& pass) const {
  return weights(pass).lora_a.rows > 0 || !weights(pass).base.gradient.empty() || !bias(pass).gradient.empty();
}

}  // namespace ballast
