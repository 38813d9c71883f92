#pragma once

#include "trainer/layers/layer.h"
#include "trainer/layers/linear.h"

namespace ballast {

// Computes sigmoid(w x) * layer(x), where w is the weight of `module` and gives one number for each token. Some
// mixtures of experts gate their shared expert in this way.
class Gated final : public Layer {
 public:
  Gated(std::string module, AnyLayer layer) : module_(std::move(module)), layer_(std::move(layer)) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  void fill_saved(const Pass& pass, ConstMatrix x) const;

  std::string module_;
  AnyLayer layer_;
  Linear gate_;
  BufferHandle output_, logit_, d_output_, dots_, d_logit_;
};

}  // namespace ballast
