#pragma once

#include "trainer/kernels/kernels.h"

namespace ballast {

// The kernels that the CPU's and the GPU's are checked against. Each is written in LibTorch's plainest operators, in
// fp64 on the host. The backward passes come from autograd.
Kernels& reference_kernels();

}  // namespace ballast
