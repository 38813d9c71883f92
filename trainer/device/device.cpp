#include "trainer/device/device.h"

namespace ballast {

std::unique_ptr<Device> make_device(const DeviceSetup& setup) {
  if (setup.kind == DeviceKind::cuda) return make_cuda_device(setup);
  return setup.kind == DeviceKind::simulated ? make_simulated_device(setup) : make_cpu_device(setup);
}

}  // namespace ballast
