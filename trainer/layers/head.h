#pragma once

#include "trainer/layers/linear.h"
#include "trainer/layers/norm.h"

namespace ballast {

struct HeadSettings {
  std::string module = "lm_head";
  bool has_bias = false;
  float scale = 1;  // of the logits
  float cap = 0;    // above 0, a logit becomes cap * tanh(logit / cap)
};

// The final norm, the output layer and the loss, for labelled tokens only and a chunk of them at a time, so that no
// buffer grows with tokens times vocabulary.
class Head {
 public:
  Head(Declarations declarations, Norm norm, const HeadSettings& settings, int64_t vocab_size);

  // Adds to the `totals` of Kernels::cross_entropy. Given a `gradient_scale`, it also replaces the hidden states by the
  // gradient of the summed loss times that. Where the tokens have them, it writes their losses in the first case, and
  // reads their weights in the second.
  void run(const Pass& pass, Matrix hidden, std::span<double> totals, std::optional<float> gradient_scale) const;

  // Those of the last chunk, in fp32 and before their cap, until another layer runs.
  Matrix logits(const Pass& pass) const { return pass.whole(logits_).column_range(0, vocab_size_); }

 private:
  Norm norm_;
  Linear output_;
  int64_t vocab_size_;
  float scale_, cap_;
  BufferHandle labelled_, normed_, d_normed_, logits_, d_logits_;
};

}  // namespace ballast
