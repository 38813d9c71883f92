#pragma once

#include "trainer/model/micro_batch.h"
#include "trainer/shard/gradients.h"
#include "trainer/shard/weights.h"

namespace ballast {

// Which tokens of a micro-batch a linear layer's rows are, for LoRA's dropout.
struct Tokens {
  Tokens() = default;
  explicit Tokens(const MicroBatch& batch) : Tokens(batch, 0, batch.tokens()) {}
  Tokens(const MicroBatch& batch, int64_t first, int64_t count)
      : keys(slice(batch.dropout_keys, first, count)), seed(batch.dropout_seed) {}

  Indices keys;
  std::optional<uint64_t> seed;
};

// The layers that have weights, forward and backward, on the compute stream. Their unit must be acquired. A backward
// pass adds to the gradients of those of its weights that are trained.
class Layers {
 public:
  Layers(RankState& rank, const GatheredWeights& weights, Gradients& gradients);

  void embed(const MicroBatch& batch);
  void embed_backward(const MicroBatch& batch);

  void norm(const NormTensors& norm, ConstMatrix x, Matrix y);
  void norm_backward(const NormTensors& norm, ConstMatrix x, ConstMatrix dy, Matrix dx);  // adds to dx

  void linear(const LinearTensors& linear, ConstMatrix x, Matrix y, Write write, const Tokens& tokens);
  // `dx` may be the memory of `x`.
  void linear_backward(const LinearTensors& linear, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write,
                       const Tokens& tokens);

 private:
  // Calls work(first row, rows) on a weight matrix in the compute type, expanding it a part at a time if need be.
  template <typename Work>
  void for_expanded(TensorId id, const Work& work);
  void multiply(TensorId weight, ConstMatrix x, Matrix y, Write write, float scale = 1);
  void multiply_back(TensorId weight, ConstMatrix dy, Matrix dx, Write write, float scale = 1);
  void add_weight_gradient(TensorId weight, ConstMatrix x, ConstMatrix dy, float scale = 1);

  std::optional<DropoutSpec> dropout_of(const LinearTensors& linear, const Tokens& tokens, Write write) const;
  ConstMatrix drop(const LinearTensors& linear, ConstMatrix x, const Tokens& tokens);
  Matrix low_rank(int64_t rows) const;

  RankState& rank_;
  const Parameters& parameters_;
  const GatheredWeights& weights_;
  Gradients& gradients_;
  Kernels& kernels_;
  NormSpec norm_spec_;
  float lora_scale_ = 0;
};

}  // namespace ballast
