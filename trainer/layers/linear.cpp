#include "trainer/layers/linear.h"

#include <algorithm>
#include <utility>

#include "io/random.h"
#include "trainer/layers/expansion.h"

namespace ballast {
namespace {

void multiply(const Pass& pass, const Weight& weight, ConstMatrix x, Matrix y, Product product) {
  product.transpose_b = true;
  for_expanded(pass, weight, [&](int64_t first, ConstMatrix rows) {
    pass.kernels().matmul(x, rows, y.column_range(first, rows.rows), product);
  });
}

void multiply_back(const Pass& pass, const Weight& weight, ConstMatrix dy, Matrix dx, Product product) {
  for_expanded(pass, weight, [&](int64_t first, ConstMatrix rows) {
    pass.kernels().matmul(dy.column_range(first, rows.rows), rows, dx, product);
    product.write = Write::add;
  });
}

void add_gradient(const Pass& pass, const Weight& weight, ConstMatrix x, ConstMatrix dy, Product product) {
  product.transpose_a = true;
  product.write = weight.write;
  if (!weight.gradient.empty()) pass.kernels().matmul(dy, x, weight.gradient, product);
}

bool lie_end_to_end(const Weight& first, const Weight& next) {
  const auto touch = [](ConstBytes a, ConstBytes b) { return a.empty() ? b.empty() : a.data() + a.size() == b.data(); };
  return first.quantization == Quantization::none && next.quantization == Quantization::none &&
         first.type == next.type && first.write == next.write && touch(first.bytes, next.bytes) &&
         touch(first.gradient.bytes(), next.gradient.bytes());
}

bool drops(const Pass& pass) { return pass.tokens().dropout_seed && pass.workplace().lora_dropout > 0; }

DropoutSpec dropout_of(const Pass& pass, const Weight& a, Write write) {
  return {mix(*pass.tokens().dropout_seed, a.name_hash), pass.workplace().lora_dropout, write};
}

}  // namespace

// The base weights, the A matrices or the B matrices of neighbouring projections, which one product multiplies.
struct Linear::Stack {
  template <typename View>
  View of_outputs(View y) const {
    return y.column_range(first_output, weight.rows);
  }
  Matrix of_low_rank(Matrix low) const { return low.column_range(first_rank, ranks); }

  Weight weight;
  int64_t first_output;
  int64_t first_rank, ranks;  // its columns of the low-rank products
  float lora_scale;
  int64_t parts = 1;
};

Linear::Linear(Declarations declarations, int64_t inputs, const std::vector<Projection>& projections,
               DeclaredTensor::Kind kind, float scale)
    : scale_(scale) {
  using Kind = DeclaredTensor::Kind;
  for (const auto& [module, outputs, has_bias] : projections) {
    weights_.push_back(declarations.tensor(module + ".weight", {outputs, inputs}, kind));
    const Kind bias_kind = kind == Kind::table ? kind : Kind::projection_bias;
    biases_.push_back(has_bias ? declarations.tensor(module + ".bias", {outputs}, bias_kind) : TensorHandle());
  }
  const Handle<DeclaredProduct> product = declarations.product(weights_);
  const BufferShape low_rank{.need = BufferShape::Need::for_each_adapter, .product = product};
  low_rank_ = declarations.saved(low_rank);
  d_low_rank_ = declarations.scratch(low_rank);
  dropped_ = declarations.scratch({.columns = inputs, .need = BufferShape::Need::for_dropout, .product = product});
  int64_t outputs = 0;
  for (const Projection& it : projections) outputs += it.outputs;
  dora_ = DoraFactors(declarations, product, inputs, outputs,
                      std::ranges::max(projections, {}, &Projection::outputs).outputs);
  const BufferShape whole_product{.columns = outputs, .need = BufferShape::Need::for_dora, .product = product};
  unscaled_ = declarations.saved(whole_product);
  d_unscaled_ = declarations.scratch(whole_product);
}

void Linear::for_projections(const Pass& pass, const ProjectionWork& work) const {
  for (int64_t column = 0; const TensorHandle handle : weights_) {
    work(pass.weights(handle), column);
    column += pass.weights(handle).base.rows;
  }
}

std::vector<Linear::Stack> Linear::stacks_of(const Pass& pass, Weight Weights::* member) const {
  const auto can_join = [&](const Stack& last, const Stack& next) {
    // With dropout, each adapter reads an input of its own. Each B always does, so they join only as equal parts.
    if (member == &Weights::lora_a && drops(pass)) return false;
    if (member == &Weights::lora_b &&
        (next.weight.expands || last.weight.rows != last.parts * next.weight.rows ||
         last.first_output + last.weight.rows != next.first_output || last.weight.columns != next.weight.columns ||
         last.lora_scale != next.lora_scale))
      return false;
    return lie_end_to_end(last.weight, next.weight);
  };
  std::vector<Stack> stacks;
  int64_t outputs = 0;
  int64_t ranks = 0;
  for (const TensorHandle handle : weights_) {
    const Weights& own = pass.weights(handle);
    const Stack next{own.*member, outputs, ranks, own.lora_a.rows, own.lora_scale};
    outputs += own.base.rows;
    ranks += own.lora_a.rows;
    if (next.weight.rows == 0) continue;
    if (stacks.empty() || !can_join(stacks.back(), next)) {
      stacks.push_back(next);
      continue;
    }
    Stack& last = stacks.back();
    last.weight.bytes = {last.weight.bytes.data(), last.weight.bytes.size() + next.weight.bytes.size()};
    last.weight.rows += next.weight.rows;
    last.weight.gradient.rows += next.weight.gradient.rows;
    last.ranks += next.ranks;
    ++last.parts;
  }
  return stacks;
}

ConstMatrix Linear::adapter_input(const Pass& pass, const Stack& a, ConstMatrix x) const {
  if (!drops(pass)) return x;
  pass.kernels().dropout(x, pass.dropout_keys(), pass[dropped_], dropout_of(pass, a.weight, Write::replace));
  return pass[dropped_];
}

void Linear::multiply_by_adapters(const Pass& pass, ConstMatrix x, Matrix y, Write write) const {
  const Matrix low = pass[low_rank_];
  for (const Stack& a : stacks_of(pass, &Weights::lora_a))
    multiply(pass, a.weight, adapter_input(pass, a, x), a.of_low_rank(low), {});
  for (const Stack& b : stacks_of(pass, &Weights::lora_b))
    multiply(pass, b.weight, b.of_low_rank(low), b.of_outputs(y),
             {.scale = b.lora_scale, .write = write, .parts = b.parts});
}

// The adapters' products are bound by memory, and the base's by arithmetic. So where the adapters cover every column,
// they write first, and the base's product adds at little cost.
void Linear::multiply_by_all(const Pass& pass, ConstMatrix x, Matrix y, Write write) const {
  const bool all_adapted =
      std::ranges::all_of(weights_, [&](TensorHandle handle) { return pass.weights(handle).lora_a.rows > 0; });
  if (all_adapted) multiply_by_adapters(pass, x, y, std::exchange(write, Write::add));
  for (const Stack& base : stacks_of(pass, &Weights::base))
    multiply(pass, base.weight, x, base.of_outputs(y), {.scale = scale_, .write = write});
  if (!all_adapted) multiply_by_adapters(pass, x, y, Write::add);
}

// With dropout, PEFT's DoRA scales only the product with what is kept of the input.
void Linear::find_unscaled(const Pass& pass, ConstMatrix x) const {
  if (!drops(pass)) {
    multiply_by_all(pass, x, pass[unscaled_], Write::replace);
    return;
  }
  for_projections(pass, [&](const Weights& own, int64_t first) {
    const ConstMatrix input = own.lora_a.rows > 0 ? adapter_input(pass, {own.lora_a}, x) : x;
    multiply(pass, own.base, input, pass[unscaled_].column_range(first, own.base.rows), {});
  });
  multiply_by_adapters(pass, x, pass[unscaled_], Write::add);
}

void Linear::forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const {
  if (dora_.is_used(pass)) {
    dora_.find(pass, weights_);
    find_unscaled(pass, x);
    pass.kernels().multiply(pass[unscaled_], dora_.factors(pass), y, write);
    for_projections(pass, [&](const Weights& own, int64_t first) {
      if (!drops(pass) || own.lora_a.rows == 0) return;
      pass.kernels().scale(x, pass[dropped_], -1, Write::replace);
      pass.kernels().dropout(x, pass.dropout_keys(), pass[dropped_], dropout_of(pass, own.lora_a, Write::add));
      multiply(pass, own.base, pass[dropped_], y.column_range(first, own.base.rows),
               {.scale = -1, .write = Write::add});
    });
  } else {
    multiply_by_all(pass, x, y, write);
  }
  for (int64_t index = 0, column = 0; index < std::ssize(weights_); ++index) {
    const int64_t outputs = pass.weights(weights_[index]).base.rows;
    if (biases_[index]) pass.kernels().add_bias(pass.values(biases_[index]), y.column_range(column, outputs));
    column += outputs;
  }
}

ConstMatrix Linear::unscaled_gradient(const Pass& pass, ConstMatrix dy) const {
  return dora_.is_used(pass) ? ConstMatrix(pass[d_unscaled_]) : dy;
}

void Linear::find_magnitudes_gradient(const Pass& pass, ConstMatrix x, ConstMatrix dy) const {
  if (pass.is_stale()) find_unscaled(pass, x);
  for_projections(pass, [&](const Weights& own, int64_t first) {
    if (own.magnitudes.gradient.empty()) return;
    const Matrix terms = pass[unscaled_].column_range(first, own.base.rows);
    pass.kernels().multiply(terms, dora_.inverse_norms(pass).column_range(first, terms.columns), terms, Write::replace);
    pass.kernels().multiply(terms, dy.column_range(first, terms.columns), terms, Write::replace);
    pass.kernels().add_bias_backward(terms, own.magnitudes.gradient);
  });
}

void Linear::find_low_rank_gradient(const Pass& pass, ConstMatrix dy) const {
  if (dora_.is_used(pass)) {
    if (pass.is_stale()) dora_.find(pass, weights_);
    pass.kernels().multiply(dy, dora_.factors(pass), pass[d_unscaled_], Write::replace);
  }
  for (const Stack& b : stacks_of(pass, &Weights::lora_b))
    multiply_back(pass, b.weight, b.of_outputs(unscaled_gradient(pass, dy)), b.of_low_rank(pass[d_low_rank_]),
                  {.scale = b.lora_scale, .parts = b.parts});
}

void Linear::find_input_gradient(const Pass& pass, ConstMatrix dy, Matrix dx, Write write) const {
  const auto next_write = [&] { return std::exchange(write, Write::add); };
  for (const Stack& a : stacks_of(pass, &Weights::lora_a)) {
    const Matrix d_low = a.of_low_rank(pass[d_low_rank_]);
    if (drops(pass)) {
      multiply_back(pass, a.weight, d_low, pass[dropped_], {});
      for_projections(pass, [&](const Weights& own, int64_t first) {
        if (own.magnitudes.rows == 0 || first != a.first_output) return;
        for (const auto& [gradient, sign] : {std::pair(unscaled_gradient(pass, dy), 1.0F), {dy, -1.0F}})
          multiply_back(pass, own.base, gradient.column_range(first, own.base.rows), pass[dropped_],
                        {.scale = sign, .write = Write::add});
      });
      pass.kernels().dropout(pass[dropped_], pass.dropout_keys(), dx, dropout_of(pass, a.weight, next_write()));
    } else {
      multiply_back(pass, a.weight, d_low, dx, {.write = next_write()});
    }
  }
  for (const Stack& base : stacks_of(pass, &Weights::base))
    multiply_back(pass, base.weight, base.of_outputs(drops(pass) ? dy : unscaled_gradient(pass, dy)), dx,
                  {.scale = scale_, .write = next_write()});
}

void Linear::start_backward(const Pass& pass, ConstMatrix dy, Matrix dx) const {
  find_low_rank_gradient(pass, dy);
  find_input_gradient(pass, dy, dx, Write::replace);
}

void Linear::finish_backward(const Pass& pass, ConstMatrix x, ConstMatrix dy) const {
  if (dora_.is_used(pass)) find_magnitudes_gradient(pass, x, dy);
  const Matrix low = pass[low_rank_];
  for (const Stack& a : stacks_of(pass, &Weights::lora_a)) {
    const ConstMatrix input = adapter_input(pass, a, x);
    if (pass.is_stale()) multiply(pass, a.weight, input, a.of_low_rank(low), {});
    add_gradient(pass, a.weight, input, a.of_low_rank(pass[d_low_rank_]), {});
  }
  for (const Stack& b : stacks_of(pass, &Weights::lora_b))
    add_gradient(pass, b.weight, b.of_low_rank(low), b.of_outputs(unscaled_gradient(pass, dy)),
                 {.scale = b.lora_scale, .parts = b.parts});
  for (const Stack& base : stacks_of(pass, &Weights::base))
    add_gradient(pass, base.weight, x, base.of_outputs(dy), {.scale = scale_});

  for (int64_t index = 0, column = 0; index < std::ssize(weights_); ++index) {
    Weight& weight = pass.weights(weights_[index]).base;
    weight.write = Write::add;
    if (const Matrix d_bias = pass.gradient(biases_[index]); !d_bias.empty())
      pass.kernels().add_bias_backward(dy.column_range(column, weight.rows), d_bias);
    column += weight.rows;
  }
}

void Linear::backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const {
  find_low_rank_gradient(pass, dy);
  finish_backward(pass, x, dy);
  find_input_gradient(pass, dy, dx, write);  // last, as it may overwrite x
}

}  // namespace ballast
