#pragma once

#include "trainer/layers/pass.h"

namespace ballast {

// Attention whose scores are capped, which none of LibTorch's fused operators can do. It is made of plain products and
// one softmax kernel, for one head and one band of queries at a time, so its memory grows with a row's length and not
// with the square. A band may span several samples, so that many short ones take no more calls than a long one.
class CappedAttention {
 public:
  CappedAttention(Declarations declarations, int64_t head_size, std::optional<int64_t> window, float cap);

  void forward(const Pass& pass, const Heads& heads, Matrix y, const AttentionSpec& spec) const;
  void backward(const Pass& pass, const Heads& heads, ConstMatrix dy, const Heads& d_heads,
                const AttentionSpec& spec) const;

 private:
  struct Band;

  std::vector<Band> bands_of(const Heads& heads, int64_t key_head, const AttentionSpec& spec) const;
  void find_weights(const Pass& pass, const Heads& heads, const Band& band, const AttentionSpec& spec,
                    bool backward) const;

  float cap_;
  int64_t band_rows_;
  BufferHandle scores_, weights_, d_weights_, d_scores_, d_keys_, d_values_;
};

}  // namespace ballast
