#include <gmock/gmock.h>

#include "tests/support/support.h"
#include "trainer/doctor/checks.h"
#include "trainer/doctor/network.h"

namespace ballast::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class SimulatedDevice : public testing::Test {
 protected:
  static std::unique_ptr<Device> make_v100() {
    return make_device({DeviceKind::simulated, {interned(known_gpus().front()), 4096}});
  }

  std::unique_ptr<Device> device = make_v100();
  Bytes on_device = device->allocate(Place::device, 4096);
  Bytes pinned = device->allocate(Place::pinned, 4096);
  Bytes pageable = device->allocate(Place::host, 4096);
};

TEST_F(SimulatedDevice, RefusesWhatAGpuRefuses) {
  EXPECT_THAT([] { make_v100()->allocate(Place::device, 4097); }, ThrowsMessage<Failure>(HasSubstr("out of memory")));
  EXPECT_THAT([&] { device->copy(Stream::upload, pageable, on_device); }, ThrowsMessage<Failure>(HasSubstr("pinned")));
  EXPECT_THROW(device->zero(Stream::compute, pinned), Failure);
  EXPECT_THROW(device->zero(Stream::host, on_device), Failure);
  const Matrix square(on_device, NumberType::bf16, 4, 4);
  device->kernels(Stream::compute).matmul(square, square, square, {});
  EXPECT_THAT([&] { device->synchronize(device->record(Stream::compute)); }, ThrowsMessage<Failure>(HasSubstr("bf16")));
}

TEST_F(SimulatedDevice, CopiesAsLateAsItMay) {
  device->zero(Stream::compute, on_device);
  device->follow(Stream::download, Stream::compute);
  device->copy(Stream::download, on_device, pinned);
  EXPECT_EQ(pinned[0], std::byte{0xFF});
  EXPECT_THAT([&] { device->note_direct_access({pinned, false}); }, ThrowsMessage<Failure>(HasSubstr("A race")));
  device->synchronize(device->record(Stream::download));
  device->note_direct_access({pinned, false});
  EXPECT_EQ(pinned[0], std::byte{0});
}

TEST_F(SimulatedDevice, FindsARaceOnASingleSharedByte) {
  device->zero(Stream::compute, on_device.first(100));
  device->copy(Stream::download, on_device.subspan(100, 100), pinned);
  EXPECT_THAT([&] { device->copy(Stream::download, on_device.subspan(99, 1), pinned); },
              ThrowsMessage<Failure>(HasSubstr("the download stream reads memory that the compute stream")));
  EXPECT_THAT([&] { device->zero(Stream::upload, on_device.subspan(199, 9)); },
              ThrowsMessage<Failure>(HasSubstr("may still be reading")));
}

TEST(Fabric, WarnsWhenNcclWouldUseSocketsOnAnInfiniBandHost) {
  const TempFolder root;
  root.write("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n");
  EXPECT_THAT(doctor::Fabric::of_this_host(root.path()).warnings(), ElementsAre());
  root.write("sys/class/infiniband/mlx5_1/ports/1/state", "4: ACTIVE\n");
  EXPECT_THAT(doctor::Fabric::of_this_host(root.path()).warnings(), testing::Contains(HasSubstr("/dev/infiniband")));

  root.write("dev/infiniband/uverbs0", "");
  doctor::Fabric fabric = doctor::Fabric::of_this_host(root.path());
  fabric.has_verbs_library = true;
  fabric.disabled_by = fabric.locked_memory_limit = "";
  EXPECT_THAT(fabric.warnings(), ElementsAre());
  fabric.disabled_by = "NCCL_IB_DISABLE";
  fabric.locked_memory_limit = "64.0 KiB";
  EXPECT_THAT(fabric.warnings(), ElementsAre(HasSubstr("NCCL_IB_DISABLE"), HasSubstr("ulimit -l")));
}

}  // namespace
}  // namespace ballast::test
