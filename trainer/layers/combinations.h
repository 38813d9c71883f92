// The layers that are made of other layers.
#pragma once

#include "trainer/layers/norm.h"

namespace ballast {

// layer(norm(x))
class PreNorm final : public Layer {
 public:
  PreNorm(Norm norm, AnyLayer layer) : norm_(std::move(norm)), layer_(std::move(layer)) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  Norm norm_;
  AnyLayer layer_;
  BufferHandle normed_;
};

// norm(layer(x))
class PostNorm final : public Layer {
 public:
  PostNorm(AnyLayer layer, Norm norm) : layer_(std::move(layer)), norm_(std::move(norm)) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  AnyLayer layer_;
  Norm norm_;
  BufferHandle output_;
};

// factor * layer(x)
class Scaled final : public Layer {
 public:
  Scaled(AnyLayer layer, float factor) : layer_(std::move(layer)), factor_(factor) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  AnyLayer layer_;
  float factor_;
  BufferHandle output_;
};

// first(x) + second(x). It must be a block's branch itself, and not lie inside another layer, because its `dx` can't be
// the same memory as `x`.
class Parallel final : public Layer {
 public:
  Parallel(AnyLayer first, AnyLayer second) : first_(std::move(first)), second_(std::move(second)) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  AnyLayer first_, second_;
  BufferHandle copy_;
};

// Runs a layer on one tile (a slice of the micro-batch's tokens) at a time, so that the layer's buffers stay small. The
// layer must treat each token by itself, as an MLP does.
class Tiled final : public Layer {
 public:
  explicit Tiled(AnyLayer layer) : layer_(std::move(layer)) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  AnyLayer layer_;
};

}  // namespace ballast
