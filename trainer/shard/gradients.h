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

  // From here until `reduce`, the compute stream may add to the unit's gradients. With `is_replaced`, the first wave
  // doesn't zero the gradients of a block's matrices, and the first product must overwrite them (see `is_unwritten`).
  void begin(int unit, WavePosition wave, bool is_replaced);
  void reduce(int unit, WavePosition wave);

  // Waits for the step's reductions. Returns this rank's term of each unit's squared gradient norm.
  std::vector<double> squares();

  Matrix matrix(TensorId id) const;  // empty for a tensor that is frozen
  // Whether `begin` has left the matrix for its first product to replace.
  bool is_unwritten(TensorId id) const;

 private:
  Shard* trainable_shard(int unit) const;
  void clear(const Shard& shard, Stream stream, bool spares_matrices);
  void sum_squares(const Shard& shard, ConstBytes gradient);
  Bytes whole_of(const Shard& shard) const;
  Bytes own_part_of(const Shard& shard) const;
  Event& slot_released(int unit) { return released_[rank_.buffers.state.gradient_slot[unit]]; }

  RankState& rank_;
  Passage passage_;
  std::vector<int64_t> square_places_;  // for each unit that is trained, its place in the buffers of squares
  std::vector<Event> released_;         // for each slot
  std::vector<const Tensor*> unwritten_;
};

}  // namespace ballast
