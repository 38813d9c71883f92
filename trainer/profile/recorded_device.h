#pragma once

#include "trainer/comm/communicator.h"
#include "trainer/profile/recorder.h"

namespace ballast::profile {

// For --profile: a device that passes all its work on to another, and has a recorder time that work.
class RecordedDevice : public Device {
 public:
  virtual Recorder& recorder() = 0;
  // Wraps a communicator of the inner device, so that its calls are recorded too.
  virtual std::unique_ptr<Communicator> recorded(std::unique_ptr<Communicator> inner) = 0;
};

std::unique_ptr<RecordedDevice> make_recorded_device(Device& inner);

}  // namespace ballast::profile
