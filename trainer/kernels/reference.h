#pragma once

#include "trainer/kernels/kernels.h"

namespace ballast {

// Each kernel in ATen's plainest operators, in fp64 on the host. Backward passes come from autograd.
Kernels& reference_kernels();

}  // namespace ballast
