#pragma once

#include "trainer/device/device.h"

namespace ballast {

// Kernels that queue the CPU's on a device's stream, declaring what each reads and writes. They refuse the number types
// that the GPU would.
std::unique_ptr<Kernels> make_queued_kernels(Device& device, Stream stream, const Processor& processor);

}  // namespace ballast
