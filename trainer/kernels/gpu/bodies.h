#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <array>
#include <bit>
#include <cmath>

#include "trainer/kernels/kernels.h"

// A GPU kernel is a struct of operands with one call operator, its body, which the tests also run on the host.
// A body takes (row, column) and is independent of all others; or it takes (team, index), and is run by all the lanes
// of a team, which meet at each `sum` or `max`. None uses atomics, so the same operands always give the same bits.
#ifdef __CUDACC__
#define BALLAST_BODY __host__ __device__
#else
#define BALLAST_BODY
#endif

namespace ballast::gpu {

BALLAST_BODY inline float load(ConstMatrix matrix, int64_t row, int64_t column) {
  const int64_t at = row * matrix.stride + column;
  if (matrix.type == NumberType::bf16) return reinterpret_cast<const c10::BFloat16*>(matrix.data)[at];
  if (matrix.type == NumberType::fp16) return reinterpret_cast<const c10::Half*>(matrix.data)[at];
  return reinterpret_cast<const float*>(matrix.data)[at];
}

BALLAST_BODY inline void store(Matrix matrix, int64_t row, int64_t column, float value) {
  const int64_t at = row * matrix.stride + column;
  if (matrix.type == NumberType::bf16) {
    reinterpret_cast<c10::BFloat16*>(matrix.data)[at] = value;
  } else if (matrix.type == NumberType::fp16) {
    reinterpret_cast<c10::Half*>(matrix.data)[at] = value;
  } else {
    reinterpret_cast<float*>(matrix.data)[at] = value;
  }
}

BALLAST_BODY inline void add(Matrix matrix, int64_t row, int64_t column, float value) {
  store(matrix, row, column, load(matrix, row, column) + value);
}

// The levels of the compact formats, in the device's memory.
struct Levels {
  std::array<float, 16> nf4;
  std::array<float, 256> with_sign, without_sign;
};

}  // namespace ballast::gpu
