#pragma once

#include <concepts>
#include <memory>

#include "trainer/layers/pass.h"

namespace ballast {

// A function from hidden states `x` to hidden states `y`, with its backward pass written out. Each matrix has a row for
// each token, and `dx` and `dy` are the gradients of `x` and `y`. A Pass gives the layer its weights, its buffers and
// the kernels. `write` says whether the result replaces what `y` or `dx` holds, or is added to it.
class Layer {
 public:
  virtual ~Layer() = default;

  // Lists the layer's tensors, matrix products, buffers and settings. It is called once, before the layer first runs.
  virtual void declare(Declarations declarations) = 0;
  // `y` may be the same memory as `x`.
  virtual void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const = 0;
  // Computes `dx`, and adds to the gradients of the trained weights. `dx` may be the same memory as `x` or `dy`. The
  // call may overwrite the buffers that `forward` saved.
  virtual void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const = 0;
};

// Holds a layer of any kind, so that a model's description can nest layers as plain values. Copies share the layer.
class AnyLayer {
 public:
  template <std::derived_from<Layer> Kind>
  AnyLayer(Kind layer) : layer_(std::make_shared<Kind>(std::move(layer))) {}

  Layer* operator->() { return layer_.get(); }
  const Layer* operator->() const { return layer_.get(); }

 private:
  std::shared_ptr<Layer> layer_;
};

}  // namespace ballast
