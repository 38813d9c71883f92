#pragma once

#include "trainer/layers/layer.h"
#include "trainer/layers/linear.h"

namespace ballast {

struct MlpSettings {
  int64_t inner_size = 0;
  Activation activation = Activation::swiglu;
  bool has_bias = false;
  // The names of the input projections. A gated MLP has the gate's module and then the up projection's, or one module
  // that gives both in that order.
  std::vector<std::string> input_modules{"mlp.gate_proj", "mlp.up_proj"};
  std::string output_module = "mlp.down_proj";
};

class Mlp final : public Layer {
 public:
  explicit Mlp(MlpSettings settings) : settings_(std::move(settings)) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  Matrix gate(const Pass& pass) const;  // empty unless the activation is gated
  Matrix up(const Pass& pass) const;

  MlpSettings settings_;
  Linear input_, output_;
  BufferHandle inner_, activated_;
};

}  // namespace ballast
