#pragma once

#include <algorithm>

#include "trainer/layers/pass.h"
#include "trainer/plan/limits.h"

namespace ballast {

// Calls work(first_row, rows) with a weight matrix in a form that the matrix product can read. A weight that `expands`,
// such as a quantised one, is first converted to the type that the rank computes in, into a shared buffer. If an
// unquantised matrix is too large for that buffer, `work` is called once for each slice of its rows.
template <typename Work>
void for_expanded(const Pass& pass, const Weight& weight, const Work& work) {
  const Bytes room = pass.workplace().expansion;
  const NumberType type = pass.workplace().sizes.compute_type;
  if (!weight.expands) {
    work(0, weight.values());
  } else if (weight.quantization != Quantization::none) {
    const Matrix expanded(room, type, weight.rows, weight.columns);
    pass.kernels().dequantize(weight.quantization, weight.bytes, expanded);
    work(0, expanded);
  } else {
    int64_t most = std::ssize(room) / size_of(type) / weight.columns;
    if (most < weight.rows && most > product_alignment) most -= most % product_alignment;  // so that all are aligned
    for (int64_t first = 0; first < weight.rows; first += most) {
      const Matrix expanded(room, type, std::min(most, weight.rows - first), weight.columns);
      pass.kernels().convert(weight.values().row_range(first, expanded.rows), expanded);
      work(first, expanded);
    }
  }
}

}  // namespace ballast
