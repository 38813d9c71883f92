#pragma once

#include "trainer/kernels/kernels.h"

namespace ballast {

// Kernels::matmul on the host, for any mixture of number types. An element's bits depend only on its row of `a`, its
// column of `b` and the instruction set: never on the other rows or the threads. Each thread keeps up to 1.5 MiB.
void gemm(ConstMatrix a, ConstMatrix b, Matrix c, Product product);

}  // namespace ballast
