#pragma once

#include <map>

#include "trainer/shard/gradients.h"
#include "trainer/shard/weights.h"
#include "trainer/step/micro_batch.h"

namespace ballast {

// Gives the layers their passes: it ties what each part of the model has declared to a rank's planned memory.
class Bindings {
 public:
  // `shared_attention` is used only if the rank shares its rows.
  Bindings(RankState& rank, SharedAttention& shared_attention);

  // A part's tensors, whose unit is acquired. They have gradients only if `gradients` has begun that unit.
  std::vector<Weights> weights_of(size_t part, const GatheredWeights& weights, const Gradients* gradients) const;
  Pass pass(size_t part, std::span<Weights> weights, const MicroBatch& batch) const;

 private:
  void write_rotary_tables();
  void bind_buffers();

  RankState& rank_;
  Workplace workplace_;
  std::map<const Tensor*, std::vector<TokenRows::Run>> token_runs_;
  std::vector<std::vector<std::vector<BoundBuffer>>> buffers_;  // for each part, and each micro-batch that has its own
};

}  // namespace ballast
