#pragma once

#include "trainer/comm/world.h"
#include "trainer/device/memory.h"
#include "trainer/doctor/cases.h"

// Holds a rank's kernels and collectives to their references, on the hardware at hand.
namespace ballast::doctor {

// A device of its own, with room for any case, whose kernels take operands from the host.
class TestDevice final : private Ferry {
 public:
  explicit TestDevice(const DeviceSetup& setup, Size largest = Size::large);

  Kernels& kernels() { return ferried_; }

 private:
  Bytes carry_over(ConstBytes home) override;
  void carry_back(ConstBytes copy, Bytes home) override { memory_.read(copy, home); }
  void discard_copies() override { used_ = 0; }

  std::unique_ptr<Device> device_;
  BufferList list_;
  Buffer copies_;
  Memory memory_;
  FerriedKernels ferried_;
  int64_t used_ = 0;
};

struct KernelCheck {
  int64_t cases = 0;
  KernelNames failed;
  std::string first_fault;
};

KernelCheck check_kernels(DeviceSetup setup, NumberType type, Size largest);

// The short form, for the start of a run. Collective. Warns of the kernels that fail on any rank. The device runs the
// reference in place of this rank's.
std::unique_ptr<Device> make_checked_device(const World& world, DeviceSetup setup, NumberType type);

// Collective. Throws if a gather or a reduction, of equal ranges or unequal, is wrong on any rank. `probe` is on the
// device, and has probe_bytes.
void check_collectives(const World& world, Communicator& ranks, Device& device, Memory& memory, Bytes probe);

}  // namespace ballast::doctor
