#pragma once

#include "trainer/layers/capped_attention.h"

namespace ballast {

struct AttentionCoreSettings {
  int64_t query_size() const { return heads * head_size; }
  int64_t key_size() const { return key_heads * head_size; }

  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  std::optional<int64_t> window;  // a token attends to this many, itself included
  std::optional<float> scale;     // of the scores, in place of 1 / sqrt(head_size)
  float score_cap = 0;            // above 0, a score becomes cap * tanh(score / cap)
  std::string sinks;              // a parameter with a further score for each head, which has no value
};

// Causal attention within each sample, from queries, keys and values that a layer has made ready.
class AttentionCore {
 public:
  AttentionCore() = default;
  // The core declares its buffers in the scope of the layer that owns it. `strides` are those of the rows of the
  // queries, the keys and the values.
  AttentionCore(Declarations declarations, AttentionCoreSettings settings, std::array<int64_t, 3> strides);

  // In generation, it also puts the keys and the values into the cache.
  void forward(const Pass& pass, const Heads& heads) const;
  void backward(const Pass& pass, const Heads& heads, const Heads& d_heads) const;

  Matrix output(const Pass& pass) const { return pass[attended_]; }
  Matrix d_output(const Pass& pass) const { return pass[d_attended_]; }  // which the owner fills for `backward`

 private:
  AttentionSpec spec(const Pass& pass) const;
  void attend(const Pass& pass, const Heads& heads) const;

  AttentionCoreSettings settings_;
  std::optional<CappedAttention> capped_;
  TensorHandle sinks_;
  BufferHandle attended_, log_sums_, d_attended_, kept_, lost_, cached_keys_, cached_values_;
};

}  // namespace ballast
