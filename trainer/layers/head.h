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

  // Adds the loss and the count of right guesses to `totals`. Given a `gradient_scale`, it also replaces the hidden
  // states by the gradient of the summed loss times that scale. If the tokens have Tokens::label_losses, a call without
  // the scale writes each label's loss there, and a call with it weighs each label by Tokens::label_weights.
  void run(const Pass& pass, Matrix hidden, std::span<double> totals, std::optional<float> gradient_scale) const;

  // Returns the fp32 logits of the labelled tokens from `first` on, as many as a chunk holds. They haven't been capped,
  // and they last until another layer runs.
  Matrix logits(const Pass& pass, Matrix hidden, int64_t first) const;
  float cap() const { return cap_; }

 private:
  Norm norm_;
  Linear output_;
  int64_t vocab_size_;
  float scale_, cap_;
  BufferHandle labelled_, normed_, d_normed_, logits_, d_logits_;
};

}  // namespace ballast
