#pragma once

#include <array>

#include "trainer/device/device.h"
#include "trainer/device/scratch_file.h"

namespace ballast {

// A rank's planned buffers, carved from one arena for each place.
class Memory {
 public:
  // `disk_folder` is needed only if some buffer is on a disk.
  Memory(Device& device, const BufferList& list, Buffer staging, const fs::path& disk_folder = {});

  bool on_disk(ConstBytes bytes) const;
  const ScratchFile* disk() const { return disk_.get(); }  // null if no buffer is on one

  Bytes operator[](const Buffer& buffer) const { return at(buffer, 0); }
  Bytes at(const Buffer& buffer, int64_t index) const;

  // These reach memory in any place, and wait until they are done. They follow the compute stream's earlier work; the
  // caller waits for any other stream's, and for the disk's.
  void write(ConstBytes from, Bytes to);
  void read(ConstBytes from, Bytes to);

  // Gives up to staging_bytes of memory as the host can read them, copying them into `staging` if need be. It is for a
  // thread other than the trainer's, and waits for no stream.
  ConstBytes fetch(ConstBytes from, const Buffer& staging) const;

 private:
  ConstBytes view(ConstBytes from);
  bool on_device(ConstBytes bytes) const;
  void copy_and_wait(ConstBytes from, Bytes to);

  Device& device_;
  std::array<Bytes, all_places.size()> arenas_;
  Bytes staging_;
  std::shared_ptr<ScratchFile> disk_;
};

}  // namespace ballast
