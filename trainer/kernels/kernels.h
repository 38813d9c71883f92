#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>
#include <span>
#include <vector>

#include "io/quantization.h"
#include "trainer/kernels/matrix.h"

// The interface to all the arithmetic of training, Kernels, and the settings that its calls take. The CPU, the GPU and
// an fp64 reference each implement it.
namespace ballast {

// GELU's tanh form is x * sigmoid(gelu_linear * x + gelu_cubic * x^3).
constexpr float gelu_linear = 1.5957691216057308F;
constexpr float gelu_cubic = gelu_linear * 0.044715F;
constexpr float root_half = std::numbers::sqrt2_v<float> / 2;
constexpr float normal_peak = std::numbers::inv_sqrtpi_v<float> * root_half;

// Whether a result replaces what its output holds, or is added to it.
enum class Write { replace, add };
enum class NormKind { rms, layer };
// swiglu, geglu and sigmoid_gate are gated: they compute f(gate) * up, where f is SiLU, GELU's tanh form or the
// sigmoid. The others compute f(up).
enum class Activation { swiglu, geglu, gelu_tanh, gelu_erf, silu, sigmoid_gate };

constexpr bool is_gated(Activation activation) {
  return activation == Activation::swiglu || activation == Activation::geglu || activation == Activation::sigmoid_gate;
}

// Calls work(Function<kind>()), so that a back end's loop is compiled once for each activation.
template <template <Activation> typename Function, typename Work>
void with_activation(Activation kind, const Work& work) {
  if (kind == Activation::swiglu) return work(Function<Activation::swiglu>());
  if (kind == Activation::geglu) return work(Function<Activation::geglu>());
  if (kind == Activation::gelu_tanh) return work(Function<Activation::gelu_tanh>());
  if (kind == Activation::gelu_erf) return work(Function<Activation::gelu_erf>());
  if (kind == Activation::silu) return work(Function<Activation::silu>());
  work(Function<Activation::sigmoid_gate>());
}

// The settings of a matrix product, c = scale * a b.
struct Product {
  bool transpose_a = false;
  bool transpose_b = false;
  float scale = 1;
  Write write = Write::replace;
  // Above 1, the call is this many independent products of one shape, side by side. The matrix of weights, which is `c`
  // if `a` is transposed and otherwise `b`, is cut into equal runs of rows, and the other two into runs of columns.
  int64_t parts = 1;
};

// The operands of a product.
struct Factors {
  // The operands of one of the product's `parts`.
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
  bool backward;  // rotates the other way, which gives the gradient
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

// For capped_softmax. Row r of the scores belongs to the query whose own key is column `diagonal` + r.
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

// For scale_runs.
struct RunSpec {
  Write write = Write::replace;
  bool takes_sigmoid = false;  // multiplies by each factor's sigmoid, in place of the factor
};

struct RouteSpec {
  bool normalises;  // scales the chosen experts' probabilities to add up to 1
  float pull = 0;   // multiplies the `pulls` of route_backward
};

// For delta_rule. The sizes are those of one head.
struct DeltaSpec {
  // The backward pass keeps the state after each chunk of this many tokens.
  static constexpr int64_t chunk = 64;

  constexpr int64_t workspace_columns(int64_t value_heads) const {
    return value_heads * key_size * (3 + (value_size + chunk - 1) / chunk);
  }

  int64_t key_size;
  int64_t value_size;
  bool continues = false;  // starts from the `states` that the last call left, and not from zero
};

struct AdamWSpec {
  float gradient_scale;  // multiplies the gradient, to undo the loss scale and to clip
  float decay;           // 1 - learning rate * weight decay
  float beta1;
  float beta2;
  float step_size;          // learning rate / (1 - beta1^step)
  float second_correction;  // 1 / sqrt(1 - beta2^step)
  float epsilon;
  float one_minus_beta1;  // rounded from the exact difference, as PyTorch's are
  float one_minus_beta2;
};

// Adafactor's kernels work on a run of a matrix's elements in row-major order. The run starts at element `first`, and
// may start and end within a row. The matrix's statistics (`sums` and `factors`) are one number for each row, and then
// one for each column.
struct FactoredSpec {
  int64_t first;
  int64_t rows;
  int64_t columns;
  float gradient_scale;
};

// A kernel reads its operands that are a ConstMatrix or a span of const, and writes the others. Arithmetic is in fp32,
// and operands may have different number types, except that the two inputs of `matmul` must have the same type. A
// matrix has a row for each token, unless it holds weights. `dx` means the gradient of `x`. The gradients of weights
// are fp32, are added to, and are skipped if empty.
// Device::kernels gives those of a stream, and a call may return before its work is done.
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

  // Cuts each row into runs as wide as `weight`, and normalises each run by itself. If a row has several runs, `bias`
  // must be empty.
  virtual void norm(ConstMatrix x, ConstMatrix weight, ConstMatrix bias, Matrix y, NormSpec spec) = 0;
  // `dx` may be `x` or `dy`.
  virtual void norm_backward(ConstMatrix x, ConstMatrix weight, ConstMatrix dy, Matrix dx, Matrix d_weight,
                             Matrix d_bias, NormSpec spec) = 0;
  // Applies rotary position embeddings in place. A row of the fp32 `table` holds a position's cosines, and then its
  // sines.
  virtual void rotate(Matrix heads, ConstMatrix table, Indices positions, RotarySpec spec) = 0;
  // y = f(gate) * up. For an activation with no gate, y = f(up).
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

  // `weights` gets the softmax of cap * tanh(scores / cap), over the keys that each query sees: its own, and as many
  // earlier ones as its position and the window allow. If `d_weights` is given, `d_scores` gets the scores' gradient.
  // `scores` and `d_weights` are fp32. Both outputs are 0 for the keys that a query doesn't see.
  virtual void capped_softmax(ConstMatrix scores, Indices positions, ConstMatrix d_weights, Matrix weights,
                              Matrix d_scores, SoftmaxSpec spec) = 0;

  virtual void fill(Matrix y, float value) = 0;
  // Cuts each row of `x` into as many equal runs as `factors` has columns, and multiplies each run by its own factor.
  // If `factors` has only one row, that row serves all the rows of `x`. `y` may be `x`.
  virtual void scale_runs(ConstMatrix x, ConstMatrix factors, Matrix y, RunSpec spec) = 0;
  // Multiplies element by element. If `factors` has only one row, that row serves all the rows of `x`. `y` may be `x`.
  virtual void multiply(ConstMatrix x, ConstMatrix factors, Matrix y, Write write) = 0;
  // 1 / sqrt(x), or 0 where `x` is 0 or less. Both are fp32.
  virtual void inverse_root(ConstMatrix x, Matrix y) = 0;
  // Cuts each row of `a` and `b` into as many equal runs as the fp32 `dots` has columns, and gives the dot product of
  // each pair of runs.
  virtual void dot_runs(ConstMatrix a, ConstMatrix b, Matrix dots) = 0;
  // An attention sink is a further score in a head's softmax, which has no value. This adds each head's sink to
  // `log_sums`, the logarithms of the softmax's sums. `kept` gets the share of the softmax that the keys keep, and
  // `lost` gets the sink's share, negated. All but `sinks` are fp32, tokens by heads.
  virtual void weigh_sinks(Matrix log_sums, ConstMatrix sinks, Matrix kept, Matrix lost) = 0;

  // Chooses the experts with each token's largest fp32 logits, in falling order. Of two that tie, the lower index comes
  // first. A choice's fp32 weight is its probability, times its expert's entry in the one row of `scales` if that is
  // given. A token's row of the fp32 `shares` gets every expert's probability, and then 1 for each expert that was
  // chosen and 0 for the others.
  virtual void route(ConstMatrix logits, ConstMatrix scales, std::span<int32_t> choices, Matrix weights, Matrix shares,
                     RouteSpec spec) = 0;
  // `pulls` is empty, or one fp32 row with a number for each expert. spec.pull times that row is a further gradient of
  // each token's probabilities, from the auxiliary loss. Unless it is empty, `d_scales` gets each token's fp32 terms of
  // the gradient of `scales`.
  virtual void route_backward(ConstMatrix logits, ConstMatrix scales, Indices choices, ConstMatrix d_weights,
                              ConstMatrix pulls, Matrix d_logits, Matrix d_scales, RouteSpec spec) = 0;
  // Covers the edges.size() - 1 experts from `first_expert` on. Gives each choice of one of them a row in a matrix that
  // is sorted by expert and then by token, and writes the row's number to `places`. The nth of these experts has the
  // rows from edges[n] to edges[n + 1]. A choice of any other expert gets the place -1.
  virtual void sort_choices(Indices choices, int32_t first_expert, std::span<int32_t> places,
                            std::span<int32_t> edges) = 0;
  // Copies each row of `x` to the rows of `sorted` that its places name. Every row of `x` has equally many places, and
  // a place of -1 is skipped.
  virtual void spread_rows(ConstMatrix x, Indices places, Matrix sorted) = 0;
  // The reverse: each row of `y` gets the sum of the rows of `sorted` that its places name.
  virtual void collect_rows(ConstMatrix sorted, Indices places, Matrix y, Write write) = 0;
  // Does a `matmul` for each expert, on the rows that `edges` gives that expert. The matrix of weights, which is `c` if
  // `a` is transposed and otherwise `b`, is cut into an equal run of rows for each expert. At most one operand is
  // transposed, and rows outside the edges aren't touched.
  virtual void multiply_by_experts(ConstMatrix a, ConstMatrix b, Matrix c, Indices edges, Product product) = 0;
  // gpt-oss's activation. Each column of `y` comes from two neighbours in `pairs`, of which the first is the gate.
  virtual void activate_pairs(ConstMatrix pairs, Matrix y) = 0;
  // Replaces the pairs by their gradient.
  virtual void activate_pairs_backward(Matrix pairs, ConstMatrix dy) = 0;

  // A causal convolution of each column by itself: a token's `y` is a weighted sum of the last few rows of `x`, within
  // the token's sample. The fp32 `taps` have a row of weights for each of those rows, and the row for the token itself
  // comes last. `x` may have further rows at its start, for earlier tokens.
  virtual void convolve(ConstMatrix x, ConstMatrix taps, Indices positions, Matrix y) = 0;
  virtual void convolve_backward(ConstMatrix x, ConstMatrix taps, Indices positions, ConstMatrix dy, Matrix dx,
                                 Matrix d_taps) = 0;
  // The gates for delta_rule. A row of the fp32 `inputs` has a number `a` for each head, and then a `b` for each. A row
  // of the fp32 `gates` gets each head's decay, exp(-exp(log_rate) softplus(a)), and then each head's strength,
  // sigmoid(b). The decay is 0 for a sample's first token.
  virtual void delta_gates(ConstMatrix inputs, ConstMatrix log_rates, Indices positions, Matrix gates) = 0;
  // `d_gates` holds the gradients of the decay's logarithm and of the strength, and is replaced by the gradient of
  // `inputs`. `d_log_rates` gets each token's fp32 terms of the gradient of `log_rates`.
  virtual void delta_gates_backward(ConstMatrix inputs, ConstMatrix log_rates, Matrix d_gates, Matrix d_log_rates) = 0;
  // The gated delta rule, all in fp32. Each value head has a state matrix S, of key_size rows and value_size columns.
  // With ' for the transpose, each token in turn does this: S *= decay; residual = v - S'k; S += strength k residual';
  // y = S'q. `states` are left as they are after the last token.
  virtual void delta_rule(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix gates, Matrix states,
                          Matrix residuals, Matrix y, DeltaSpec spec) = 0;
  // The backward pass of a delta_rule that began with no state. `d_gates` gets what delta_gates_backward takes.
  // `workspace` needs spec.workspace_columns floats for each token.
  virtual void delta_rule_backward(ConstMatrix q, ConstMatrix k, ConstMatrix gates, ConstMatrix residuals,
                                   ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Matrix d_gates, Bytes workspace,
                                   DeltaSpec spec) = 0;

  // Adds the rows' losses to totals[0], and the number of rows predicted rightly to totals[1]. `d_logits` gets the
  // gradient of spec.scale times the sum of the losses. It may be the same memory as the fp32 `logits`, or empty.
  // Unless they are empty, `weights` has a further factor for each row's gradient, and `losses` gets each row's loss.
  virtual void cross_entropy(ConstMatrix logits, Indices targets, std::span<const float> weights, Matrix d_logits,
                             std::span<float> losses, std::span<double> totals, LossSpec spec) = 0;
  // Adds the sum of the squares to total[0].
  virtual void sum_squares(ConstMatrix x, std::span<double> total) = 0;

  // `first` and `second` are the moments. In all the optimizers, `copy` is either empty, or one row that also gets the
  // new weights, in its own number type.
  virtual void adamw(std::span<const float> gradient, std::span<float> weights, std::span<float> first,
                     std::span<float> second, Matrix copy, AdamWSpec spec) = 0;
  // The moments are quantised in blocks, as in io/weights/quantized.h. The update uses the new moments before they are
  // rounded again.
  virtual void adamw_8bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                          std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales,
                          Matrix copy, AdamWSpec spec) = 0;
  // As adamw_8bit, but with the 4-bit blocks of nibbles.h.
  virtual void adamw_4bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                          std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales,
                          Matrix copy, AdamWSpec spec) = 0;
  // The last three kernels are Adafactor's. This one adds each scaled gradient's square to its row's sum and to its
  // column's sum.
  virtual void factored_sums(std::span<const float> gradient, std::span<float> sums, FactoredSpec spec) = 0;
  // An element's update is its scaled gradient times its row's and its column's factor. Adds the updates' squares to
  // total[0].
  virtual void factored_norm(std::span<const float> gradient, std::span<const float> factors, std::span<double> total,
                             FactoredSpec spec) = 0;
  // weights = weights * decay - update * step_size
  virtual void factored_update(std::span<const float> gradient, std::span<const float> factors,
                               std::span<float> weights, Matrix copy, FactoredSpec spec, float decay,
                               float step_size) = 0;
};

}  // namespace ballast
