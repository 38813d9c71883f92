#pragma once

#include <optional>

#include "trainer/kernels/kernels.h"

namespace ballast::gpu {

// Implements Kernels::attention with LibTorch's operators for packed samples, which lie end to end with no padding. It
// uses flash attention where that suits the GPU and the operands, and otherwise the memory-efficient operator. Samples
// of one chosen length can use cuDNN's. All that the operators allocate comes from `workspace`.
struct PackedAttention {
  void forward(ConstMatrix q, ConstMatrix k, ConstMatrix v, Matrix y, Matrix log_sums, Bytes workspace,
               const AttentionSpec& spec) const;
  void backward(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix y, ConstMatrix log_sums, ConstMatrix dy,
                Matrix dq, Matrix dk, Matrix dv, Bytes workspace, const AttentionSpec& spec) const;

  int capability;  // CUDA's compute capability: 80 for sm_80
  bool deterministic = false;
  std::optional<int> cuda_index;  // if empty, the operands are on the host, and attention_stand_ins.h computes
  // LibTorch builds a cuDNN graph for each new shape, and for every call on packed samples. So cuDNN is worth using for
  // only one shape: a single sample of exactly this length. 0 never uses cuDNN.
  int64_t cudnn_tokens = 0;
};

}  // namespace ballast::gpu
