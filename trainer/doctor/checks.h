#pragma once

#include "trainer/comm/world.h"
#include "trainer/device/memory.h"
#include "trainer/doctor/cases.h"

// Holds a rank's kernels to the reference, on the hardware at hand.
namespace ballast::doctor {

// A device of its own, with room for any case, whose kernels take operands from the host.
class TestDevice final : private Ferry {
 public:
  explicit TestDevice(const DeviceSetup& setup, Size largest);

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

KernelCheck check_kernels(DeviceSetup setup, NumberType type, Size largest, bool with_mixing = true);

// Collective. Runs the small cases at the start of a run, and the mixing cases only `with_mixing`. Throws if a kernel
// fails on any rank, unless the setup allows the reference to run in its place. It then warns, and returns a setup that
// distrusts the kernels that failed on this rank.
DeviceSetup checked(const World& world, DeviceSetup setup, NumberType type, bool with_mixing);

// Returns an error's message without the stack trace that LibTorch adds.
std::string first_line_of(const std::exception& error);

}  // namespace ballast::doctor
