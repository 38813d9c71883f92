#pragma once

#include "trainer/layers/dora.h"

namespace ballast {

// A linear module of the model, under the name that transformers gives it.
struct Projection {
  std::string module;
  int64_t outputs = 0;
  bool has_bias = false;
};

// The projections that read one input, such as attention's queries, keys and values, with their LoRA or DoRA adapters.
// Their outputs lie side by side in one matrix, so that weights which lie end to end in memory can be multiplied as one
// matrix.
class Linear {
 public:
  Linear() = default;
  // `scale` multiplies the product with the base weights.
  Linear(Declarations declarations, int64_t inputs, const std::vector<Projection>& projections,
         DeclaredTensor::Kind kind = DeclaredTensor::Kind::projection, float scale = 1);

  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const;
  // `dx` may be the same memory as `x`.
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const;

  // The backward pass in two halves, for a layer that can rebuild `x` only after it has used `dx`. The first half
  // computes `dx`, and the second the weights' gradients. No other Linear may run between the two.
  void start_backward(const Pass& pass, ConstMatrix dy, Matrix dx) const;
  void finish_backward(const Pass& pass, ConstMatrix x, ConstMatrix dy) const;

  const Weights& first_weights(const Pass& pass) const { return pass.weights(weights_.front()); }

 private:
  // The base weights, A matrices or B matrices of neighbouring projections, which one product multiplies.
  struct Stack;
  using ProjectionWork = std::function<void(const Weights&, int64_t first_output)>;

  void for_projections(const Pass& pass, const ProjectionWork& work) const;
  void multiply_by_all(const Pass& pass, ConstMatrix x, Matrix y, Write write) const;
  void find_unscaled(const Pass& pass, ConstMatrix x) const;
  ConstMatrix unscaled_gradient(const Pass& pass, ConstMatrix dy) const;
  void find_magnitudes_gradient(const Pass& pass, ConstMatrix x, ConstMatrix dy) const;

  std::vector<Stack> stacks_of(const Pass& pass, Weight Weights::* member) const;
  ConstMatrix adapter_input(const Pass& pass, const Stack& a, ConstMatrix x) const;
  void multiply_by_adapters(const Pass& pass, ConstMatrix x, Matrix y, Write write) const;
  void find_low_rank_gradient(const Pass& pass, ConstMatrix dy) const;
  void find_input_gradient(const Pass& pass, ConstMatrix dy, Matrix dx, Write write) const;

  std::vector<TensorHandle> weights_, biases_;
  float scale_ = 1;
  BufferHandle low_rank_, d_low_rank_;  // the adapters' products with A, side by side, and their gradient
  BufferHandle dropped_;                // an adapter's input after dropout
  DoraFactors dora_;
  BufferHandle unscaled_, d_unscaled_;  // the product before DoRA's factors, and its gradient
};

}  // namespace ballast
