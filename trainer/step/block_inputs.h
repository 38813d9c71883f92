#pragma once

#include <array>

#include "trainer/shard/rank_state.h"
#include "trainer/step/micro_batch.h"

namespace ballast {

// Each block's input, kept from the forward pass for the backward: on the device, or offloaded by way of
// two buffers, so that one is copied while the other is used.
class BlockInputs {
 public:
  explicit BlockInputs(RankState& rank)
      : buffers_(rank.buffers.activations),
        device_(rank.device),
        memory_(rank.memory),
        passage_(rank.passage_through(buffers_.input_windows)) {}

  void save(int64_t block, const MicroBatch& batch);
  // The compute stream may read it until `release`.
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
  std::array<Event, 2> free_;
  int turn_ = 0;
  bool is_passing_ = false;  // whether the input last restored came through one of the two buffers
};

}  // namespace ballast
