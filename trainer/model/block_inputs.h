#pragma once

#include <array>

#include "trainer/model/micro_batch.h"

namespace ballast {

// Each block's input, kept from the forward pass for the backward: on the device, or offloaded to the host by way of
// two buffers, so that one is copied while the other is used.
class BlockInputs {
 public:
  explicit BlockInputs(RankState& rank) : rank_(rank) {}

  void save(int64_t block, const MicroBatch& batch);
  // The compute stream may read it until `release`.
  ConstMatrix restore(int64_t block, const MicroBatch& batch);
  void release();

 private:
  Matrix kept(int64_t block, const MicroBatch& batch) const;
  Matrix next_passage(const MicroBatch& batch);

  RankState& rank_;
  std::array<Event, 2> free_;
  int passage_ = 0;
};

}  // namespace ballast
