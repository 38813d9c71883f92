#pragma once

#include <map>

#include "trainer/shard/gradients.h"
#include "trainer/shard/weights.h"
#include "trainer/step/micro_batch.h"

namespace ballast {

// Builds the Pass through which a layer sees its weights and buffers, by tying what the layer declared to the rank's
// planned memory. A `part` is an index into the model's parts: the embedding, then the blocks, then the head.
class Bindings {
 public:
  // `shared_attention` is used only if the rank shares its rows with other ranks (context parallelism).
  Bindings(RankState& rank, SharedAttention& shared_attention);

  // The part's tensors. The caller must have acquired the part's weights from `weights`. The tensors have gradients
  // only if `gradients` is given, and Gradients::begin has been called for them.
  std::vector<Weights> weights_of(size_t part, const GatheredWeights& weights, const Gradients* gradients) const;
  Pass pass(size_t part, std::span<Weights> weights, const MicroBatch& batch) const;

 private:
  void write_rotary_tables();
  void bind_buffers();

  RankState& rank_;
  Workplace workplace_;
  std::map<const Tensor*, std::vector<TokenRows::Run>> token_runs_;
  // For each part, the buffers of each micro-batch. A recomputed block has one set for all its micro-batches.
  std::vector<std::vector<std::vector<BoundBuffer>>> buffers_;
};

}  // namespace ballast
