#pragma once

#include "trainer/layers/linear.h"
#include "trainer/layers/norm.h"

namespace ballast {

struct DeltaNetSettings {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;  // of a head
  int64_t value_size = 0;
  int64_t taps = 4;  // of the convolution
  float epsilon = 0;
  bool is_fused_by_head = false;  // Qwen3-Next's two projections put out all that belongs to each key head in turn
};

// The gated delta net of Qwen3.5, which stands in place of attention. Each head keeps a state of a fixed size, so its
// time grows only with the row's length. The state and the short convolution before it start anew with each sample.
class DeltaNet final : public Layer {
 public:
  explicit DeltaNet(DeltaNetSettings settings);

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  int64_t keys() const { return settings_.key_heads * settings_.key_size; }
  int64_t values() const { return settings_.value_heads * settings_.value_size; }
  int64_t channels() const { return 2 * keys() + values(); }
  DeltaSpec spec(bool continues = false) const { return {settings_.key_size, settings_.value_size, continues}; }
  Matrix part(Matrix all, int64_t index) const;  // the queries, the keys, the values or the output's gates

  void declare_inputs(Declarations declarations);
  void regroup(const Pass& pass, bool backward) const;
  void project(const Pass& pass, ConstMatrix x) const;
  void convolve(const Pass& pass) const;
  void prepare(const Pass& pass) const;
  void recur(const Pass& pass) const;
  void prepare_backward(const Pass& pass) const;

  DeltaNetSettings settings_;
  Linear wide_input_, narrow_input_, output_;
  Norm query_norm_, key_norm_, output_norm_;
  TensorHandle convolution_, log_rates_, decay_bias_;
  // The wide projection has the queries, the keys, the values and the output's gates; the narrow one has a and b.
  BufferHandle wide_, narrow_, fused_wide_, fused_narrow_, regrouped_;
  BufferHandle taps_, convolved_, activated_, units_, gate_inputs_, gates_, states_, residuals_, recalled_, normed_,
      gated_;
  BufferHandle d_taps_, d_activated_, d_gates_, workspace_, d_input_;
  // In generation: each sample's state, the last inputs of its convolution, and room to move those on by one token.
  BufferHandle cached_states_, recent_inputs_, next_inputs_;
};

}  // namespace ballast
