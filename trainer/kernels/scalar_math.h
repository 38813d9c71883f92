// The arithmetic on single numbers and single tokens that the CPU's kernels and the GPU's share. Each function is a
// piece of the kernel of a like name, which kernels.h describes. Sizes are small here, so neither back end needs vector
// instructions for them.
#pragma once

#include <cmath>

#include "trainer/kernels/kernels.h"

#ifdef __CUDACC__
#define BALLAST_ANYWHERE __host__ __device__ __forceinline__
#else
#define BALLAST_ANYWHERE inline
#endif

namespace ballast::scalar {

BALLAST_ANYWHERE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
BALLAST_ANYWHERE float inverse_root(float x) { return x <= 0 ? 0 : 1 / sqrtf(x); }
BALLAST_ANYWHERE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// A view of an fp32 matrix, indexed by row. An empty matrix gives null rows.
struct Floats {
  static Floats of(ConstMatrix matrix) {
    return {matrix.empty() ? nullptr : reinterpret_cast<float*>(const_cast<std::byte*>(matrix.data)), matrix.stride};
  }
  BALLAST_ANYWHERE float* operator[](int64_t row) const { return data == nullptr ? nullptr : data + row * stride; }

  float* data;
  int64_t stride;
};

// gpt-oss's activation of one gate and the number that it gates, for Kernels::activate_pairs.
struct ClampedPair {
  static constexpr float limit = 7;
  static constexpr float sharpness = 1.702F;

  // The comparisons let NaN through.
  BALLAST_ANYWHERE ClampedPair(float given_gate, float given_up)
      : gate(given_gate > limit ? limit : given_gate),
        up(fabsf(given_up) > limit ? copysignf(limit, given_up) : given_up),
        open(sigmoid(sharpness * gate)),
        is_gate_free(gate == given_gate),
        is_up_free(up == given_up) {}

  BALLAST_ANYWHERE float value() const { return (up + 1) * gate * open; }
  BALLAST_ANYWHERE float d_gate(float dy) const {
    return is_gate_free ? dy * (up + 1) * open * (1 + sharpness * gate * (1 - open)) : 0;
  }
  BALLAST_ANYWHERE float d_up(float dy) const { return is_up_free ? dy * gate * open : 0; }

  float gate, up, open;
  bool is_gate_free, is_up_free;  // the input wasn't clamped, and so has a gradient
};

BALLAST_ANYWHERE void weigh_sink(float& log_sum, float sink, float& kept, float& lost) {
  kept = sigmoid(log_sum - sink);
  lost = -sigmoid(sink - log_sum);
  log_sum += softplus(sink - log_sum);
}

BALLAST_ANYWHERE float log_decay(float a, float log_rate) { return -expf(log_rate) * softplus(a); }

// This and delta_gate_backward compute one head, and take one token's rows of their operands.
BALLAST_ANYWHERE void delta_gate(const float* inputs, float log_rate, bool is_first, int64_t heads, int64_t head,
                                 float* gates) {
  gates[head] = expf(log_decay(inputs[head], log_rate)) * (is_first ? 0.0F : 1.0F);
  gates[heads + head] = sigmoid(inputs[heads + head]);
}

BALLAST_ANYWHERE void delta_gate_backward(const float* inputs, float log_rate, int64_t heads, int64_t head,
                                          float* d_gates, float* d_log_rates) {
  d_log_rates[head] = d_gates[head] * log_decay(inputs[head], log_rate);
  d_gates[head] *= -expf(log_rate) * sigmoid(inputs[head]);
  d_gates[heads + head] *= sigmoid(inputs[heads + head]) * sigmoid(-inputs[heads + head]);
}

// One token's softmax over the experts, for Kernels::route and route_backward. `scale_of(expert)` gives the expert's
// entry in the kernel's `scales`, or 1 if there are none.
class Router {
 public:
  BALLAST_ANYWHERE Router(const float* logits, int experts, int chosen, RouteSpec spec)
      : logits_(logits), experts_(experts), chosen_(chosen), spec_(spec), largest_(logits[0]) {
    for (int expert = 1; expert < experts; ++expert) largest_ = fmaxf(largest_, logits[expert]);
    for (int expert = 0; expert < experts; ++expert) sum_ += expf(logits[expert] - largest_);
  }

  template <typename Scales>
  BALLAST_ANYWHERE void route(const Scales& scale_of, int32_t* choices, float* weights, float* shares) const {
    for (int turn = 0; turn < chosen_; ++turn) choices[turn] = best_after(turn == 0 ? -1 : choices[turn - 1]);
    const float total = divisor(choices);
    for (int turn = 0; turn < chosen_; ++turn)
      weights[turn] = probability(choices[turn]) / total * scale_of(choices[turn]);
    if (shares == nullptr) return;
    for (int expert = 0; expert < experts_; ++expert) {
      shares[expert] = probability(expert);
      shares[experts_ + expert] = 0;
    }
    for (int turn = 0; turn < chosen_; ++turn) shares[experts_ + choices[turn]] = 1;
  }

  // Calls set(expert, the gradient of its logit).
  template <typename Scales, typename Set>
  BALLAST_ANYWHERE void backward(const Scales& scale_of, const int32_t* choices, const float* d_weights,
                                 const float* pulls, float* d_scales, const Set& set) const {
    const float total = divisor(choices);
    float mean = 0;
    for (int turn = 0; turn < chosen_; ++turn)
      mean += probability(choices[turn]) / total * scale_of(choices[turn]) * d_weights[turn];
    float mean_pull = 0;
    for (int expert = 0; pulls != nullptr && expert < experts_; ++expert)
      mean_pull += probability(expert) * pulls[expert];

    for (int expert = 0; expert < experts_; ++expert) {
      int turn = 0;
      while (turn < chosen_ && choices[turn] != expert) ++turn;
      const float share = probability(expert) / total;
      const float d_scale = turn < chosen_ ? share * d_weights[turn] : 0;
      // Normalised weights are a softmax over the chosen logits alone.
      float gradient = d_scale * scale_of(expert) - (turn < chosen_ || !spec_.normalises ? share * mean : 0);
      if (pulls != nullptr) gradient += spec_.pull * probability(expert) * (pulls[expert] - mean_pull);
      set(expert, gradient);
      if (d_scales != nullptr) d_scales[expert] = d_scale;
    }
  }

 private:
  BALLAST_ANYWHERE float probability(int expert) const { return expf(logits_[expert] - largest_) / sum_; }

  BALLAST_ANYWHERE float divisor(const int32_t* choices) const {
    if (!spec_.normalises) return 1;
    float total = 0;
    for (int turn = 0; turn < chosen_; ++turn) total += probability(choices[turn]);
    return total;
  }

  // NaN counts as the largest logit, so that even then each choice is a different expert.
  BALLAST_ANYWHERE float key(int expert) const { return logits_[expert] <= INFINITY ? logits_[expert] : INFINITY; }

  BALLAST_ANYWHERE int best_after(int last) const {
    const float limit = last < 0 ? INFINITY : key(last);
    int best = -1;
    float highest = 0;
    for (int expert = 0; expert < experts_; ++expert) {
      const float own = key(expert);
      if ((own < limit || (own == limit && expert > last)) && (best < 0 || own > highest)) {
        best = expert;
        highest = own;
      }
    }
    return best;
  }

  const float* logits_;
  int experts_, chosen_;
  RouteSpec spec_;
  float largest_;
  float sum_ = 0;
};

// What Kernels::delta_rule_backward keeps in its workspace. `dq`, `dk` and `d_log_decay` have a row for each token,
// with key_size numbers for each value head. `states` holds every head's state matrix, of key_size rows, after each
// whole chunk of DeltaSpec::chunk tokens.
struct DeltaWorkspace {
  static DeltaWorkspace in(Bytes bytes, int64_t tokens, int64_t heads, DeltaSpec spec) {
    const int64_t width = heads * spec.key_size;
    float* all = slice(as_span<float>(bytes), 0, tokens * spec.workspace_columns(heads)).data();
    return {{all, width},
            {all + tokens * width, width},
            {all + 2 * tokens * width, width},
            {all + 3 * tokens * width, spec.value_size}};
  }

  Floats dq, dk, d_log_decay, states;
};

}  // namespace ballast::scalar
