// Moves state to and from a rank's disk while the step goes on. The host's stream starts each transfer and later waits
// for it, so events order the disk with the device. A thread does the transfers in the order in which they started, so
// a read sees every earlier write.
#pragma once

#include <map>

#include "trainer/device/memory.h"
#include "trainer/device/worker.h"

namespace ballast {

class DiskQueue {
 public:
  using Transfers = std::vector<ScratchFile::Transfer>;

  // Some transfers that were started together.
  struct Ticket {
    int64_t number = 0;  // 0 for none
    std::vector<Access> accesses;
  };

  DiskQueue(Device& device, const Memory& memory);

  // Both are queued on the host's stream. Its later work may use the transfers' memory only after `finish`.
  Ticket start(Transfers transfers);
  void finish(const Ticket& ticket);
  void finish_all() { finish({started_}); }

  // Whether a write that begins at the same byte of the disk has been started after the ticket's transfers.
  bool is_outdated(const Ticket& ticket, ConstBytes on_disk) const;

 private:
  Device& device_;
  const Memory& memory_;
  int64_t started_ = 0;
  std::map<const std::byte*, int64_t> latest_writes_;
  std::shared_ptr<Worker> worker_;  // none without a disk
};

// Copies one kind of state between the device and wherever that state is kept. A buffer on the disk passes whole
// through one of two pinned windows. Steps repeat, so each read also starts the read that followed it last time, into
// the other window.
class Passage {
 public:
  using HostWork = std::function<void(Bytes)>;  // queues work for the host's stream

  Passage(Device& device, const Memory& memory, DiskQueue& queue, const Buffer& windows);

  // Both are ordered like a copy on `stream`. `store` calls `on_arrival` with the bytes that have left the device, in
  // memory that the host's stream can read.
  void load(Stream stream, ConstBytes kept, Bytes on_device);
  void store(Stream stream, ConstBytes on_device, Bytes kept, const HostWork& on_arrival = {});

  // For bytes that the host's stream makes: `fill` writes them into memory from which they reach `kept`.
  void produce(Bytes kept, const HostWork& fill);

  // Forgets what the windows hold. Call it after the disk has been written other than through this passage.
  void forget() { windows_[0].holds = windows_[1].holds = {}; }

 private:
  struct Window {
    Bytes memory;
    ConstBytes holds;  // on the disk
    DiskQueue::Ticket ticket;
    Event copied;  // to the device
  };

  Window* holder_of(ConstBytes kept);
  Window& other_than(const Window* window) { return windows_[window == windows_.data() ? 1 : 0]; }
  void start_reading(Window& window, ConstBytes kept);
  void read_ahead(const std::byte* loaded);
  void wait_for_device(const Window& window);

  Device& device_;
  const Memory& memory_;
  DiskQueue& queue_;
  std::array<Window, 2> windows_;
  Window* latest_ = nullptr;
  bool has_read_ahead_ = false;  // into the other window
  std::pair<const std::byte*, const std::byte*> last_loads_;
  // A unit's successor depends on the direction of the pass, which the last two loads tell.
  std::map<std::pair<const std::byte*, const std::byte*>, const std::byte*> successors_;
  std::map<const std::byte*, ConstBytes> latest_extents_;  // a block's input is as long as its micro-batch
};

}  // namespace ballast
