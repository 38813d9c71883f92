#pragma once

#include "trainer/layers/linear.h"
#include "trainer/layers/norm.h"

namespace ballast {

struct RouterSettings {
  std::string module = "mlp.gate";
  int64_t experts = 0;
  int64_t chosen = 0;      // how many experts each token chooses
  bool normalises = true;  // the chosen experts' weights are scaled to add up to 1
  bool has_bias = false;
  // Gemma 4's router is an ordinary projection behind a norm, and has a trained factor for each expert.
  bool is_projection = false;
  std::optional<Norm> norm;
  float logit_scale = 1;
  std::string scales;  // the name of the tensor of those factors; empty for none
};

// Chooses each token's experts in a mixture, and weighs each choice. The backward pass includes the gradient of the
// auxiliary loss that balances the experts' loads, which docs/experts.md defines.
class Router {
 public:
  explicit Router(RouterSettings settings) : settings_(std::move(settings)) {}

  // The router's scratch buffers count as those of the layer that owns it, so they last through that layer's call.
  void declare(Declarations declarations);
  void find_logits(const Pass& pass, ConstMatrix x) const;
  // Fills choices() and weights(). It reads the saved logits and not the input, so a second call in the backward pass
  // makes the same choices.
  void choose(const Pass& pass) const;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix d_weights, Matrix dx) const;

  std::span<int32_t> choices(const Pass& pass) const { return as_span<int32_t>(pass[choices_].bytes()); }
  Matrix weights(const Pass& pass) const { return pass[weights_]; }

 private:
  ConstMatrix input(const Pass& pass, ConstMatrix x) const;

  RouterSettings settings_;
  Linear linear_;
  TensorHandle scales_;
  BufferHandle normed_, logits_, choices_, weights_, shares_, d_logits_;
};

}  // namespace ballast
