#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include "trainer/kernels/matrix.h"

namespace ballast {

inline at::ScalarType scalar_type(NumberType type) {
  if (type == NumberType::fp32) return at::kFloat;
  return type == NumberType::bf16 ? at::kBFloat16 : at::kHalf;
}

// A LibTorch tensor that views the matrix's memory, which must be on `device`.
inline at::Tensor tensor_of(ConstMatrix matrix, at::Device device = at::kCPU) {
  return at::for_blob(const_cast<std::byte*>(matrix.data), {matrix.rows, matrix.columns})
      .strides({matrix.stride, 1})
      .options(at::device(device).dtype(scalar_type(matrix.type)))
      .target_device(device)
      .make_tensor();
}

}  // namespace ballast
