#pragma once

#include <array>

#include "trainer/optim/update_rule.h"

namespace ballast {

// Updates the rank's own ranges, each on the device or on the host. The host takes state that is on a disk in chunks.
class Optimizer {
 public:
  explicit Optimizer(RankState& rank);

  // Updates a unit as soon as its gradient has been reduced, where may_update_early allows that. It does nothing unless
  // the host updates the unit. The step's `update` then leaves the unit out.
  void update_early(int unit, const Update& update);
  // Collective. Queues the update unit by unit, so that the next step can start on the first while the last is pending.
  void update(const Update& update);

  // Both wait for the latest update.
  std::vector<HeldArray> masters();
  std::vector<HeldArray> state();

 private:
  // Calls `work` for each of the shard's `runs_`, or chunk by chunk if they are on a disk, while their arrays are where
  // the shard's stream can reach them. Without `updates`, only the gradient is read from the disk.
  void for_runs(const Shard& shard, bool updates, const PieceWork& work);
  void apply(const Shard& shard, const Update& update, Bytes copy);
  void update_shard(Shard& shard, const Update& update);
  void finish();

  RankState& rank_;
  std::vector<Piece> pieces_;
  std::vector<std::vector<Piece>> runs_;  // for each segment, the pieces that one kernel call each updates
  std::unique_ptr<UpdateRule> rule_;
  std::vector<bool> is_updated_;  // for each segment, early in this step
  // New weights cross between the host and the device through two buffers in turn. `free` tells when each can be
  // reused.
  struct Transit {
    std::array<Event, 2> free;
    int turn = 0;
  };
  Transit from_device_, from_host_;
};

}  // namespace ballast
