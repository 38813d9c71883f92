#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>
#include <span>
#include <vector>

#include "io/quantization.h"
#include "trainer/kernels/matrix.h"

namespace ballast {

// GELU's tanh form is x * sigmoid(gelu_linear * x + gelu_cubic * x^3).
constexpr float gelu_linear = 1.5957691216057308F;
constexpr float gelu_cubic = gelu_linear * 0.044715F;
constexpr float root_half = std::numbers::sqrt2_v<float> / 2;
constexpr float normal_peak = std::numbers::inv_sqrtpi_v<float> * root_half;

enum class Write { replace, add };
enum class NormKind { rms, layer };
// The first two multiply SiLU, or GELU's tanh form, of a gate by another number, and the last its sigmoid.
enum class Activation { swiglu, geglu, gelu_tanh, gelu_erf, silu, sigmoid_gate };

constexpr bool is_gated(Activation activation) {
  return activation == Activation::swiglu || activation == Activation::geglu || activation == Activation::sigmoid_gate;
}

// Calls work(a Function of the activation), so that a back end's loop is compiled for each.
template <template <Activation> typename Function, typename Work>
void with_activation(Activation kind, const Work& work) {
  if (kind == Activation::swiglu) return work(Function<Activation::swiglu>());
  if (kind == Activation::geglu) return work(Function<Activation::geglu>());
  if (kind == Activation::gelu_tanh) return work(Function<Activation::gelu_tanh>());
  if (kind == Activation::gelu_erf) return work(Function<Activation::gelu_erf>());
  if (kind == Activation::silu) return work(Function<Activation::silu>());
  work(Function<Activation::sigmoid_gate>());
}

struct Product {
  bool transpose_a = false;
  bool transpose_b = false;
  float scale = 1;
  Write write = Write::replace;
  // Several products of one shape, side by side. The weights, which are `c` if `a` is transposed and else `b`, are cut
  // into this many runs of rows, and the other two matrices into runs of columns.
  int64_t parts = 1;
};

// The operands of a product.
struct Factors {
  Factors part(Product product, int64_t index) const {
    const auto cut = [&](auto matrix, bool is_weights) {
      const int64_t size = (is_weights ? matrix.rows : matrix.columns) / product.parts;
      if (!matrix.empty())
        return is_weights ? matrix.row_range(index * size, size) : matrix.column_range(index * size, size);
      (is_weights ? matrix.rows : matrix.columns) = size;
      return matrix;
    };
    return {cut(a, false), cut(b, !product.transpose_a), cut(c, product.transpose_a)};
  }

  ConstMatrix a, b;
  Matrix c;
};

struct NormSpec {
  NormKind kind;
  float epsilon;
  Write write = Write::replace;  // of `y`, or of `dx`
  float weight_offset = 0;       // is added to each weight
};

struct RotarySpec {
  int64_t head_size;
  bool interleaved;
  bool backward;  // turns the other way
};

struct AttentionSpec {
  int64_t head_size;
  std::vector<int32_t> sample_edges;  // from 0 to the number of tokens
  std::optional<int64_t> window;      // a token sees this many, itself included
  float scale = 1 / std::sqrt(static_cast<float>(head_size));
};

// A cache of keys and values has `capacity` rows for each sample, with the sample's tokens in order from the first.
struct CacheSpec {
  int64_t head_size;
  int64_t capacity;
  int64_t window;  // a token sees this many, itself included
  float scale;
  float cap = 0;  // above 0, a score counts as cap * tanh(score / cap)

  // The first row of the cache that the token in row `place` attends to.
  constexpr int64_t first_seen(int64_t place) const {
    return place % capacity < window ? place - place % capacity : place + 1 - window;
  }
};

// Row r of the scores is a query whose own key is column `diagonal` + r.
struct SoftmaxSpec {
  int64_t diagonal;
  int64_t window;
  float cap;
};

struct LossSpec {
  float scale;
  float cap = 0;  // above 0, a logit counts as cap * tanh(logit / cap)
};

struct DropoutSpec {
  uint64_t key;
  float probability;
  Write write;
};

struct NoiseSpec {
  uint64_t key;
  float bound;
};

struct RunSpec {
  Write write = Write::replace;
  bool takes_sigmoid = false;  // of each factor
};

struct RouteSpec {
  bool normalises;  // the chosen experts' probabilities, so that they add up to 1
  float pull = 0;
};

struct DeltaSpec {
  // The backward pass keeps the state after each chunk of this many tokens.
  static constexpr int64_t chunk = 64;

  constexpr int64_t workspace_columns(int64_t value_heads) const {
    return value_heads * key_size * (3 + (value_size + chunk - 1) / chunk);
  }

  int64_t key_size;
  int64_t value_size;
  bool continues = false;  // from the states that the last call left
};

struct AdamWSpec {
  float gradient_scale;  // unscales and clips
  float decay;           // 1 - learning rate * weight decay
  float beta1;
  float beta2;
  float step_size;          // learning rate / (1 - beta1^step)
  float second_correction;  // 1 / sqrt(1 - beta2^step)
  float epsilon;
  float one_minus_beta1;  // rounded from the exact difference, as PyTorch's are
  float one_minus_beta2;
};

// Adafactor works on a run of a matrix's row-major elements, which may start and end within a row. The matrix's
// statistics are one number for each row, and then one for each column.
struct FactoredSpec {
  int64_t first;
  int64_t rows;
  int64_t columns;
  float gradient_scale;
};

// All the arithmetic of training. A ConstMatrix or a span of const is read, and the others are written. Operands of
// different number types may be mixed, and arithmetic is in fp32, but for the inputs of `matmul`, whose types match.
// Rows are tokens. Gradients of weights are fp32, are added to, and are skipped if empty.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void convert(ConstMatrix from, Matrix to) = 0;
  virtual void dequantize(Quantization format, ConstBytes blocks, Matrix to) = 0;
  // `c` has the type of `a` and `b`, or is fp32. The product may be rounded to that type before it is added.
  virtual void matmul(ConstMatrix a, ConstMatrix b, Matrix c, Product product) = 0;
  // `y` may be `x`.
  virtual void scale(ConstMatrix x, Matrix y, float factor, Write write) = 0;
  virtual void add_bias(ConstMatrix bias, Matrix y) = 0;
  virtual void add_bias_backward(ConstMatrix dy, Matrix d_bias) = 0;
  virtual void gather_rows(ConstMatrix table, Indices indices, Matrix rows) = 0;
  // Adds each row to table[index], but for those whose index is `skipped`.
  virtual void scatter_rows(ConstMatrix rows, Indices indices, Matrix table, int32_t skipped) = 0;

  // Each run of as many columns as `weight` has is normalised by itself. Several to a row can have no bias.
  virtual void norm(ConstMatrix x, ConstMatrix weight, ConstMatrix bias, Matrix y, NormSpec spec) = 0;
  // `dx` may be `x` or `dy`.
  virtual void norm_backward(ConstMatrix x, ConstMatrix weight, ConstMatrix dy, Matrix dx, Matrix d_weight,
                             Matrix d_bias, NormSpec spec) = 0;
  // A row of the fp32 `table` holds a position's cosines, and then its sines.
  virtual void rotate(Matrix heads, ConstMatrix table, Indices positions, RotarySpec spec) = 0;
  // f(gate) * up; or f(up), with no gate.
  virtual void activate(ConstMatrix gate, ConstMatrix up, Matrix y, Activation activation) = 0;
  // Replaces `gate` and `up` by their gradients, and `dy` by the `y` of the forward pass.
  virtual void activate_backward(Matrix gate, Matrix up, Matrix dy, Activation activation) = 0;
  // An element is zeroed if uniform(mix(spec.key, uint32(its token's key)), its column) < spec.probability, and the
  // rest are scaled up to make up for it.
  virtual void dropout(ConstMatrix x, Indices token_keys, Matrix y, DropoutSpec spec) = 0;

  // Adds spec.bound * (2 * uniform(mix(spec.key, uint32(its token's key)), its column) - 1) to each element.
  virtual void add_noise(Indices token_keys, Matrix y, NoiseSpec spec) = 0;

  // Causal within each sample, with grouped queries. `log_sums` is fp32, tokens by heads. `workspace` is for a GPU's
  // operators, and is empty on a CPU.
  virtual void attention(ConstMatrix q, ConstMatrix k, ConstMatrix v, Matrix y, Matrix log_sums, Bytes workspace,
                         const AttentionSpec& spec) = 0;
  virtual void attention_backward(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix y, ConstMatrix log_sums,
                                  ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Bytes workspace,
                                  const AttentionSpec& spec) = 0;
  // Attention in generation. Each row of `q` is the newest token of a sample of its own, and `places` has that token's
  // row in the cached `keys` and `values`. `log_sums` may be empty.
  virtual void attention_to_cache(ConstMatrix q, ConstMatrix keys, ConstMatrix values, Indices places, Matrix y,
                                  Matrix log_sums, const CacheSpec& spec) = 0;

  // The softmax of cap * tanh(scores / cap), over the keys that each query sees: its own, and as many before that as
  // its position and the window allow. Given the gradient of these `weights`, it also writes that of the scores. Both
  // inputs are fp32, and both outputs are 0 for the other keys.
  virtual void capped_softmax(ConstMatrix scores, Indices positions, ConstMatrix d_weights, Matrix weights,
                              Matrix d_scores, SoftmaxSpec spec) = 0;

  virtual void fill(Matrix y, float value) = 0;
  // Cuts each row into as many equal runs as `factors` has columns, and multiplies each run by its own. One row of
  // factors serves all the rows. `y` may be `x`.
  virtual void scale_runs(ConstMatrix x, ConstMatrix factors, Matrix y, RunSpec spec) = 0;
  // Element by element. One row of factors serves all the rows. `y` may be `x`.
  virtual void multiply(ConstMatrix x, ConstMatrix factors, Matrix y, Write write) = 0;
  // 1 / sqrt(x), or 0 where `x` is 0 or less. Both are fp32.
  virtual void inverse_root(ConstMatrix x, Matrix y) = 0;
  // The dot product of each of the runs that `scale_runs` has. `dots` is fp32.
  virtual void dot_runs(ConstMatrix a, ConstMatrix b, Matrix dots) = 0;
  // Adds each head's sink to its softmax, as a score that has no value. `kept` gets the share of the weight that the
  // keys keep, and `lost` minus the rest. All but the sinks are fp32, tokens by heads.
  virtual void weigh_sinks(Matrix log_sums, ConstMatrix sinks, Matrix kept, Matrix lost) = 0;

  // Picks the experts with each token's largest fp32 logits, in falling order, and the lower of two that tie. A
  // choice's fp32 weight is its probability, times its expert's number in the row of `scales` if there is one. A row of
  // the fp32 `shares` gets all the probabilities, and then 1 for each expert that was chosen and 0 for the others.
  virtual void route(ConstMatrix logits, ConstMatrix scales, std::span<int32_t> choices, Matrix weights, Matrix shares,
                     RouteSpec spec) = 0;
  // The fp32 row of `pulls`, if there is one, times spec.pull is a further gradient of each token's probabilities.
  // `d_scales` gets each token's fp32 terms of that gradient, unless it is empty.
  virtual void route_backward(ConstMatrix logits, ConstMatrix scales, Indices choices, ConstMatrix d_weights,
                              ConstMatrix pulls, Matrix d_logits, Matrix d_scales, RouteSpec spec) = 0;
  // Gives a row to each choice of the experts from `first_expert` on, sorted by expert and then by token. The rows of
  // the nth of them are from edges[n] to edges[n + 1]. The place of any other expert's choice is -1.
  virtual void sort_choices(Indices choices, int32_t first_expert, std::span<int32_t> places,
                            std::span<int32_t> edges) = 0;
  // Copies each row of `x` to its places, of which all have equally many.
  virtual void spread_rows(ConstMatrix x, Indices places, Matrix sorted) = 0;
  // Sums the rows at each row's places.
  virtual void collect_rows(ConstMatrix sorted, Indices places, Matrix y, Write write) = 0;
  // As `matmul`, for each expert on its own rows. The weights, which are `c` if `a` is transposed and else `b`, are cut
  // into a run of rows for each. At most one operand is transposed, and rows outside the edges aren't touched.
  virtual void multiply_by_experts(ConstMatrix a, ConstMatrix b, Matrix c, Indices edges, Product product) = 0;
  // gpt-oss's activation. Each column of `y` comes from two neighbours in `pairs`, of which the first is the gate.
  virtual void activate_pairs(ConstMatrix pairs, Matrix y) = 0;
  // Replaces the pairs by their gradient.
  virtual void activate_pairs_backward(Matrix pairs, ConstMatrix dy) = 0;

  // Each column of `y` is a sum over the last few rows of that column of `x`, within the token's sample. The fp32
  // `taps` have a row of weights for each of those, and the token's own comes last. `x` may start with earlier tokens.
  virtual void convolve(ConstMatrix x, ConstMatrix taps, Indices positions, Matrix y) = 0;
  virtual void convolve_backward(ConstMatrix x, ConstMatrix taps, Indices positions, ConstMatrix dy, Matrix dx,
                                 Matrix d_taps) = 0;
  // A row of the fp32 `inputs` has a number `a` for each head, and then a `b` for each. The fp32 `gates` get the decay,
  // exp(-exp(log_rate) softplus(a)), which is 0 for a sample's first token; and then the strength, sigmoid(b).
  virtual void delta_gates(ConstMatrix inputs, ConstMatrix log_rates, Indices positions, Matrix gates) = 0;
  // Replaces the gradient of the decay's logarithm and of the strength by that of the inputs. `d_log_rates` gets each
  // token's fp32 terms.
  virtual void delta_gates_backward(ConstMatrix inputs, ConstMatrix log_rates, Matrix d_gates, Matrix d_log_rates) = 0;
  // The gated delta rule, all in fp32. Each value head has a state S, with a row for each of a key's numbers. For each
  // token, S is multiplied by the decay; the residual is v - S'k; S gains strength k residual'; and y is S'q. `states`
  // are left as after the last token.
  virtual void delta_rule(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix gates, Matrix states,
                          Matrix residuals, Matrix y, DeltaSpec spec) = 0;
  // For a forward pass that began with no state. `d_gates` is as `delta_gates_backward` takes it. The `workspace` has
  // spec.workspace_columns floats for each token.
  virtual void delta_rule_backward(ConstMatrix q, ConstMatrix k, ConstMatrix gates, ConstMatrix residuals,
                                   ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Matrix d_gates, Bytes workspace,
                                   DeltaSpec spec) = 0;

  // Adds the rows' losses to totals[0], and the number predicted rightly to totals[1]. `d_logits` gets the gradient of
  // spec.scale times their sum. It may be the fp32 `logits` themselves, or empty. Unless they are empty, `weights` has
  // a further factor for each row's gradient, and `losses` gets each row's loss.
  virtual void cross_entropy(ConstMatrix logits, Indices targets, std::span<const float> weights, Matrix d_logits,
                             std::span<float> losses, std::span<double> totals, LossSpec spec) = 0;
  // Adds to total[0].
  virtual void sum_squares(ConstMatrix x, std::span<double> total) = 0;

  // In the optimizers, `copy` is one row that also gets the new weights, or is empty.
  virtual void adamw(std::span<const float> gradient, std::span<float> weights, std::span<float> first,
                     std::span<float> second, Matrix copy, AdamWSpec spec) = 0;
  // The moments are in the blocks of io/weights/quantized.h. The update uses them before they are rounded again.
  virtual void adamw_8bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                          std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales,
                          Matrix copy, AdamWSpec spec) = 0;
  // The same in the blocks of nibbles.h.
  virtual void adamw_4bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                          std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales,
                          Matrix copy, AdamWSpec spec) = 0;
  // Adds each scaled gradient's square to its row's and its column's sum.
  virtual void factored_sums(std::span<const float> gradient, std::span<float> sums, FactoredSpec spec) = 0;
  // An element's update is its scaled gradient times its row's and its column's factor. Adds their squares to total[0].
  virtual void factored_norm(std::span<const float> gradient, std::span<const float> factors, std::span<double> total,
                             FactoredSpec spec) = 0;
  // weights = weights * decay - update * step_size
  virtual void factored_update(std::span<const float> gradient, std::span<const float> factors,
                               std::span<float> weights, Matrix copy, FactoredSpec spec, float decay,
                               float step_size) = 0;
};

}  // namespace ballast
