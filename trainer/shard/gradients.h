#pragma once

#include "trainer/shard/rank_state.h"

namespace ballast {

// A wave's place in its step.
struct WavePosition {
  bool first;
  bool last;
};

// Whole fp32 gradients on the device, summed one unit at a time and then reduced to the ranks that own them.
class Gradients {
 public:
  explicit Gradients(RankState& rank);

  // From here until `reduce`, the compute stream may add to the unit's gradients.
  void begin(int unit, WavePosition wave);
  void reduce(int unit, WavePosition wave);

  // Empty for a tensor that is frozen, or that the model doesn't have.
  Matrix matrix(TensorId id) const;

 private:
  Shard* trainable_shard(int unit) const;
  Bytes whole_of(const Shard& shard) const;
  Bytes own_part_of(const Shard& shard) const;
  Event& slot_released(int unit) { return released_[rank_.buffers.state.gradient_slot[unit]]; }

  RankState& rank_;
  std::vector<Event> released_;  // for each slot
};

}  // namespace ballast
