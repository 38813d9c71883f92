#include "trainer/kernels/reference.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <limits>

#include "io/random.h"
#include "io/weights/quantized.h"
#include "trainer/kernels/nibbles.h"
#include "trainer/kernels/reference_parts.h"

namespace ballast {
namespace {

using namespace reference;

Tensor product_of(const Tensor& a, const Tensor& b, Product product) {
  const std::vector<Tensor> lefts = a.tensor_split(product.parts, 1);
  const std::vector<Tensor> rights = b.tensor_split(product.parts, product.transpose_a ? 1 : 0);
  std::vector<Tensor> parts;
  parts.reserve(lefts.size());
  for (size_t i = 0; i < lefts.size(); ++i)
    parts.push_back(
        (product.transpose_a ? lefts[i].t() : lefts[i]).mm(product.transpose_b ? rights[i].t() : rights[i]));
  return at::cat(parts, product.transpose_a ? 0 : 1) * product.scale;
}

Tensor normed(const Tensor& rows, const Tensor& weight, const Tensor& bias, NormSpec spec) {
  const Tensor x = rows.reshape({rows.numel() / weight.size(1), weight.size(1)});
  const Tensor unit = spec.kind == NormKind::layer ? at::layer_norm(x, {x.size(1)}, {}, {}, spec.epsilon)
                                                   : x * (x.square().mean(1, true) + spec.epsilon).rsqrt();
  return (unit * (weight + spec.weight_offset) + bias).reshape(rows.sizes());
}

Tensor capped(const Tensor& x, float cap) { return cap > 0 ? (x / cap).tanh() * cap : x; }

// Tokens by heads by the head's size.
Tensor heads_of(const Tensor& x, int64_t head_size) { return x.view({x.size(0), x.size(1) / head_size, head_size}); }

Tensor rotated(const Tensor& x, const Tensor& table, RotarySpec spec) {
  const Tensor heads = heads_of(x, spec.head_size);
  const int64_t turned = table.size(1);
  const Tensor cosines = table.slice(1, 0, turned / 2).unsqueeze(1);
  const Tensor sines = table.slice(1, turned / 2).unsqueeze(1);
  const Tensor a = spec.interleaved ? heads.slice(2, 0, turned, 2) : heads.slice(2, 0, turned / 2);
  const Tensor b = spec.interleaved ? heads.slice(2, 1, turned, 2) : heads.slice(2, turned / 2, turned);
  const Tensor pairs = at::stack({a * cosines - b * sines, b * cosines + a * sines}, spec.interleaved ? 3 : 2);
  return at::cat({pairs.flatten(2), heads.slice(2, turned)}, 2).flatten(1);
}

Tensor activated(const Tensor& gate, const Tensor& up, Activation activation) {
  if (activation == Activation::swiglu) return at::silu(gate) * up;
  if (activation == Activation::silu) return at::silu(up);
  if (activation == Activation::sigmoid_gate) return gate.sigmoid() * up;
  if (activation == Activation::geglu) return at::gelu(gate, "tanh") * up;
  return at::gelu(up, activation == Activation::gelu_tanh ? "tanh" : "none");
}

// The outputs, and the logarithms of the softmax's sums.
std::pair<Tensor, Tensor> attended(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionSpec& spec) {
  std::vector<Tensor> outputs;
  std::vector<Tensor> log_sums;
  for (size_t sample = 0; sample + 1 < spec.sample_edges.size(); ++sample) {
    const auto by_head = [&](const Tensor& all) {
      const Tensor own = all.slice(0, spec.sample_edges[sample], spec.sample_edges[sample + 1]);
      return heads_of(own, spec.head_size).repeat_interleave(q.size(1) / all.size(1), 1).transpose(0, 1);
    };
    Tensor scores = by_head(q).bmm(by_head(k).transpose(1, 2)) * spec.scale;
    const Tensor all = scores.new_ones({scores.size(1), scores.size(1)}, at::kBool);
    scores = scores.masked_fill(all.triu(1) | all.tril(-spec.window.value_or(scores.size(1))),
                                -std::numeric_limits<double>::infinity());
    outputs.push_back(scores.softmax(2).bmm(by_head(v)).transpose(0, 1).flatten(1));
    log_sums.push_back(scores.logsumexp(2).t());
  }
  return {at::cat(outputs), at::cat(log_sums)};
}

// The row of each element of a run, and the place of its column's statistic.
std::pair<Tensor, Tensor> places_of(std::span<const float> run, FactoredSpec spec) {
  const Tensor elements = view(run).new_ones({std::ssize(run)}, at::kLong).cumsum(0) + (spec.first - 1);
  return {elements.div(spec.columns, "floor"), elements.remainder(spec.columns) + spec.rows};
}

Tensor factored_updates(std::span<const float> gradient, std::span<const float> factors, FactoredSpec spec) {
  const auto [rows, columns] = places_of(gradient, spec);
  return read(gradient) * spec.gradient_scale * read(factors).take(rows) * read(factors).take(columns);
}

// The compact formats come from io/weights/quantized.h, which has its own oracle.
class ReferenceKernels final : public MixingKernels {
 public:
  void convert(ConstMatrix from, Matrix to) override { write(to, read(from)); }

  void dequantize(Quantization format, ConstBytes blocks, Matrix to) override {
    std::vector<float> values(to.rows * to.columns);
    if (format == Quantization::nf4) {
      ballast::dequantize(as_span<const Nf4Block>(blocks), values);
    } else {
      ballast::dequantize(as_span<const Int8Block>(blocks), values);
    }
    write(to, view(std::span(values)));
  }

  void matmul(ConstMatrix a, ConstMatrix b, Matrix c, Product product) override {
    write(c, product_of(read(a), read(b), product), product.write);
  }

  void scale(ConstMatrix x, Matrix y, float factor, Write how) override { write(y, read(x) * factor, how); }

  void add_bias(ConstMatrix bias, Matrix y) override { write(y, read(y) + read(bias)); }

  void add_bias_backward(ConstMatrix dy, Matrix d_bias) override {
    const Tensor bias = read(dy).new_zeros({dy.columns}).requires_grad_();
    (read(dy).new_zeros({dy.rows, dy.columns}) + bias).backward(read(dy));
    write(d_bias, bias.grad(), Write::add);
  }

  void gather_rows(ConstMatrix table, Indices indices, Matrix rows) override {
    write(rows, read(table).index_select(0, indices_of(indices)));
  }

  void scatter_rows(ConstMatrix rows, Indices indices, Matrix table, int32_t skipped) override {
    if (table.empty()) return;
    const Tensor weights = variable(table);
    const Tensor chosen = indices_of(indices);
    weights.index_select(0, chosen).backward(read(rows).masked_fill(chosen.eq(skipped).unsqueeze(1), 0));
    write(table, weights.grad(), Write::add);
  }

  void norm(ConstMatrix x, ConstMatrix weight, ConstMatrix bias, Matrix y, NormSpec spec) override {
    write(y, normed(read(x), read(weight), bias.empty() ? read(x).new_zeros({1}) : read(bias), spec), spec.write);
  }

  void norm_backward(ConstMatrix x, ConstMatrix weight, ConstMatrix dy, Matrix dx, Matrix d_weight, Matrix d_bias,
                     NormSpec spec) override {
    const Tensor inputs = variable(x);
    const Tensor weights = variable(weight);
    const Tensor bias = weights.new_zeros({weight.columns}).requires_grad_();
    normed(inputs, weights, bias, spec).backward(read(dy));
    write(dx, inputs.grad(), spec.write);
    write(d_weight, weights.grad(), Write::add);
    write(d_bias, bias.grad(), Write::add);
  }

  void rotate(Matrix heads, ConstMatrix table, Indices positions, RotarySpec spec) override {
    const Tensor inputs = variable(heads);
    const Tensor outputs = rotated(inputs, read(table).index_select(0, indices_of(positions)), spec);
    if (spec.backward) outputs.backward(read(heads));
    write(heads, spec.backward ? inputs.grad() : outputs);
  }

  void activate(ConstMatrix gate, ConstMatrix up, Matrix y, Activation activation) override {
    write(y, activated(read(gate), read(up), activation));
  }

  void activate_backward(Matrix gate, Matrix up, Matrix dy, Activation activation) override {
    const Tensor gates = variable(gate);
    const Tensor ups = variable(up);
    const Tensor outputs = activated(gates, ups, activation);
    outputs.backward(read(dy));
    write(dy, outputs);
    write(gate, gates.grad());
    write(up, ups.grad());
  }

  static Tensor draws_for(Indices token_keys, int64_t columns, uint64_t key) {
    std::vector<float> draws;
    for (const int32_t token : token_keys)
      for (int64_t column = 0; column < columns; ++column)
        draws.push_back(uniform(mix(key, static_cast<uint32_t>(token)), column));
    return view(std::span(draws)).clone().view({std::ssize(token_keys), columns});
  }

  void add_noise(Indices token_keys, Matrix y, NoiseSpec spec) override {
    write(y, read(y) + (draws_for(token_keys, y.columns, spec.key) * 2 - 1) * spec.bound);
  }

  void multiply(ConstMatrix x, ConstMatrix factors, Matrix y, Write mode) override {
    write(y, read(x) * read(factors), mode);
  }

  void inverse_root(ConstMatrix x, Matrix y) override { write(y, read(x).rsqrt().masked_fill(read(x).le(0), 0)); }

  void dropout(ConstMatrix x, Indices token_keys, Matrix y, DropoutSpec spec) override {
    const Tensor kept = draws_for(token_keys, x.columns, spec.key).ge(spec.probability);
    write(y, read(x) * kept / (1.0 - spec.probability), spec.write);
  }

  void attention(ConstMatrix q, ConstMatrix k, ConstMatrix v, Matrix y, Matrix log_sums, Bytes /*workspace*/,
                 const AttentionSpec& spec) override {
    const auto [outputs, sums] = attended(read(q), read(k), read(v), spec);
    write(y, outputs);
    write(log_sums, sums);
  }

  void attention_backward(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix /*y*/, ConstMatrix log_sums,
                          ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Bytes /*workspace*/,
                          const AttentionSpec& spec) override {
    const Tensor queries = variable(q);
    const Tensor keys = variable(k);
    const Tensor values = variable(v);
    const auto [outputs, sums] = attended(queries, keys, values, spec);
    // What the given sums hold beyond the keys' own belongs to a sink, which takes its share of the softmax.
    const Tensor of_keys = (sums - sums.detach()).exp();
    const Tensor kept = of_keys / (of_keys + (read(log_sums) - sums.detach()).expm1());
    (outputs * kept.repeat_interleave(spec.head_size, 1)).backward(read(dy));
    write(dq, queries.grad());
    write(dk, keys.grad());
    write(dv, values.grad());
  }

  void attention_to_cache(ConstMatrix q, ConstMatrix keys, ConstMatrix values, Indices places, Matrix y,
                          Matrix log_sums, const CacheSpec& spec) override {
    for (int64_t row = 0; row < q.rows; ++row) {
      const int64_t first = places[row] - std::min(places[row] % spec.capacity, spec.window - 1);
      const auto by_head = [&](ConstMatrix cache) {
        const Tensor seen = read(cache.row_range(first, places[row] + 1 - first));
        return seen.unflatten(1, {-1, spec.head_size}).repeat_interleave(q.columns / cache.columns, 1);
      };
      Tensor scores = (by_head(keys) * read(q.row_range(row, 1)).view({-1, spec.head_size})).sum(2) * spec.scale;
      if (spec.cap > 0) scores = (scores / spec.cap).tanh() * spec.cap;
      write(y.row_range(row, 1), (scores.softmax(0).unsqueeze(2) * by_head(values)).sum(0));
      write(log_sums.row_range(row, 1), scores.logsumexp(0));
    }
  }

  void capped_softmax(ConstMatrix scores, Indices positions, ConstMatrix d_weights, Matrix weights, Matrix d_scores,
                      SoftmaxSpec spec) override {
    const Tensor inputs = variable(scores);
    const Tensor ones = inputs.new_ones(inputs.sizes(), at::kLong);
    const Tensor distance = ones.cumsum(0) - ones.cumsum(1) + spec.diagonal;
    const Tensor unseen = distance.lt(0) | distance.ge(spec.window) | distance.gt(indices_of(positions).unsqueeze(1));
    const Tensor outputs = capped(inputs.masked_fill(unseen, 0), spec.cap)
                               .masked_fill(unseen, -std::numeric_limits<double>::infinity())
                               .softmax(1)
                               .masked_fill(unseen, 0);
    write(weights, outputs);
    if (d_scores.empty()) return;
    outputs.backward(read(d_weights));
    write(d_scores, inputs.grad());
  }

  void cross_entropy(ConstMatrix logits, Indices targets, std::span<const float> weights, Matrix d_logits,
                     std::span<float> losses, std::span<double> totals, LossSpec spec) override {
    const Tensor inputs = variable(logits);
    const Tensor each = -capped(inputs, spec.cap).log_softmax(1).gather(1, indices_of(targets).unsqueeze(1)).flatten();
    ((weights.empty() ? each : each * read(weights)).sum() * spec.scale).backward();
    if (!losses.empty()) write(losses, each.detach());
    totals[0] += each.sum().item<double>();
    totals[1] += inputs.argmax(1).eq(indices_of(targets)).sum().item<double>();
    write(d_logits, inputs.grad());
  }

  void sum_squares(ConstMatrix x, std::span<double> total) override {
    total[0] += read(x).square().sum().item<double>();
  }

  void adamw(std::span<const float> gradient, std::span<float> weights, std::span<float> first, std::span<float> second,
             Matrix copy, AdamWSpec spec) override {
    const Tensor scaled = read(gradient) * spec.gradient_scale;
    const Tensor mean = read(first) * spec.beta1 + scaled * spec.one_minus_beta1;
    const Tensor square = read(second) * spec.beta2 + scaled.square() * spec.one_minus_beta2;
    const Tensor update = mean / (square.sqrt() * spec.second_correction + spec.epsilon);
    write(weights, read(weights) * spec.decay - update * spec.step_size);
    write(first, mean);
    write(second, square);
    write(copy, view(weights));
  }

  void adamw_8bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                  std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales, Matrix copy,
                  AdamWSpec spec) override {
    const auto block_of = [](auto values, int64_t block) {
      const auto rest = values.subspan(block * moment_block_elements);
      return rest.first(std::min<size_t>(moment_block_elements, rest.size()));
    };
    std::vector<float> memory(2 * weights.size());
    const auto means = std::span(memory).first(weights.size());
    const auto squares = std::span(memory).last(weights.size());
    for (int64_t i = 0; i < std::ssize(first_scales); ++i) {
      decode_moment(Moment::first, block_of(first, i), first_scales[i], block_of(means, i));
      decode_moment(Moment::second, block_of(second, i), second_scales[i], block_of(squares, i));
    }
    adamw(gradient, weights, means, squares, copy, spec);
    for (int64_t i = 0; i < std::ssize(first_scales); ++i) {
      first_scales[i] = encode_moment(Moment::first, block_of(means, i), block_of(first, i));
      second_scales[i] = encode_moment(Moment::second, block_of(squares, i), block_of(second, i));
    }
  }

  void adamw_4bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                  std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales, Matrix copy,
                  AdamWSpec spec) override {
    constexpr size_t size = nibbles::block_elements;
    std::vector<float> means(weights.size());
    std::vector<float> squares(weights.size());
    const auto block_of = [&](std::span<float> values, size_t block) {
      return values.subspan(block * size, std::min(size, values.size() - block * size));
    };
    for (size_t i = 0; i < first_scales.size(); ++i) {
      nibbles::decode(true, first.subspan(i * size / 2), first_scales[i], block_of(means, i));
      nibbles::decode(false, second.subspan(i * size / 2), second_scales[i], block_of(squares, i));
    }
    adamw(gradient, weights, means, squares, copy, spec);
    for (size_t i = 0; i < first_scales.size(); ++i) {
      first_scales[i] = nibbles::encode(true, block_of(means, i), first.subspan(i * size / 2));
      second_scales[i] = nibbles::encode(false, block_of(squares, i), second.subspan(i * size / 2));
    }
  }

  void factored_sums(std::span<const float> gradient, std::span<float> sums, FactoredSpec spec) override {
    const auto [rows, columns] = places_of(gradient, spec);
    const Tensor squares = (read(gradient) * spec.gradient_scale).square();
    write(sums, read(sums).index_add(0, rows, squares).index_add(0, columns, squares));
  }

  void factored_norm(std::span<const float> gradient, std::span<const float> factors, std::span<double> total,
                     FactoredSpec spec) override {
    total[0] += factored_updates(gradient, factors, spec).square().sum().item<double>();
  }

  void factored_update(std::span<const float> gradient, std::span<const float> factors, std::span<float> weights,
                       Matrix copy, FactoredSpec spec, float decay, float step_size) override {
    write(weights, read(weights) * decay - factored_updates(gradient, factors, spec) * step_size);
    write(copy, view(weights));
  }
};

}  // namespace

Kernels& reference_kernels() {
  static ReferenceKernels kernels;
  return kernels;
}

}  // namespace ballast
