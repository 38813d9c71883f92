#pragma once

#include <array>

#include "trainer/shard/rank_state.h"
#include "trainer/step/micro_batch.h"

namespace ballast {

// Keeps each block's input from the forward pass until the backward pass, on the device or offloaded to the host or a
// disk. Offloaded inputs pass through two buffers on the device, so that one is copied while the other is used.
class BlockInputs {
 public:
  explicit BlockInputs(RankState& rank)
      : buffers_(rank.buffers.activations),
        device_(rank.device),
        memory_(rank.memory),
        passage_(rank.passage_through(buffers_.input_windows)) {}

  void save(int64_t block, const MicroBatch& batch);
  // Returns the saved input, which the compute stream may read until `release` is called.
  ConstMatrix restore(int64_t block, const MicroBatch& batch);
  void release();

 private:
  bool offloads(int64_t block) const;
  Matrix matrix_in(const Buffer& buffer, int64_t index, const MicroBatch& batch) const;
  Matrix kept(int64_t block, const MicroBatch& batch) const;
  Matrix next_passing(const MicroBatch& batch);

  const ActivationBuffers& buffers_;
  Device& device_;
  const Memory& memory_;
  Passage passage_;
  std::array<Event, 2> free_;  // for each of the two buffers, when its last use ends
  int turn_ = 0;               // which of the two buffers was used last
  bool is_passing_ = false;    // whether the input last restored came through one of the two buffers
};

}  // namespace ballast
