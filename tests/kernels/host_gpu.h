#pragma once

#include <memory>

#include "trainer/kernels/kernels.h"

namespace ballast::test {

// The kernels of a GPU, with their bodies run on the host. `reversed` runs the lanes and elements in the other order.
std::unique_ptr<Kernels> gpu_kernels_on_host(int capability, bool reversed);

}  // namespace ballast::test
