#pragma once

#include "trainer/shard/rank_state.h"

namespace ballast {

// Whole weights on the device, gathered one unit at a time from the ranks' shards. A unit that is still in its slot,
// and hasn't been updated since, isn't gathered again.
class GatheredWeights {
 public:
  explicit GatheredWeights(RankState& rank);

  // Starts gathering a unit, whose slot has been released.
  void prefetch(int unit);
  // From here until `release`, the compute stream may read the unit's tensors.
  void acquire(int unit);
  void release(int unit);

  Bytes bytes(TensorId id) const;  // in its segment's format

 private:
  struct Slot {
    int unit = -1;
    Event released;
  };
  struct Copy {
    int64_t version = -1;
    Event ready;
  };

  Slot& slot_of(int unit) { return slots_[rank_.buffers.state.weight_slot[unit]]; }
  Event gather(const Shard& shard, const Slot& slot);

  RankState& rank_;
  std::vector<Slot> slots_;
  std::vector<Copy> copies_;  // for each segment
};

}  // namespace ballast
