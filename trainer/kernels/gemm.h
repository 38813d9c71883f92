#pragma once

#include "trainer/kernels/kernels.h"

namespace ballast {

// Kernels::matmul on the host, for any combination of number types. The bits of an element of `c` depend only on its
// row of `a`, its column of `b` and the instruction set, and never on the other rows or the number of threads. Each
// thread keeps up to 1.5 MiB of working memory.
void gemm(ConstMatrix a, ConstMatrix b, Matrix c, Product product);

}  // namespace ballast
