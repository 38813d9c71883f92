#pragma once

#include "trainer/device/device.h"

namespace ballast {

// Runs the host's kernels later, in the order of a device's stream.
class QueuedKernels final : public Forwarding<QueuedKernels> {
 public:
  QueuedKernels(Device& device, Stream stream, Kernels& target) : device_(device), stream_(stream), target_(target) {}

  void forward(std::string_view /*name*/, auto kernel, const auto&... operands) {
    device_.submit(stream_, {access_of(operands)...}, [=, this] { (target_.*kernel)(operands...); });
  }

 private:
  Device& device_;
  Stream stream_;
  Kernels& target_;
};

}  // namespace ballast
