#pragma once

#include <functional>

#include "trainer/shard/rank_state.h"

namespace ballast {

// Several threads may call it at once.
using WeightSource = std::function<void(const Tensor& tensor, int64_t first, std::span<float> into)>;

// Fills the rank's frozen shards, or its trainable ones, reading only their ranges and a bounded piece at a time.
// Collective: an error on one rank is a SharedError on all.
void load_shards(RankState& rank, bool trainable, const WeightSource& source);

// Fills both the frozen and the trainable shards, as load_shards does. With `is_new_adapter`, DoRA's magnitudes don't
// come from the source: they are the norms of the frozen rows as those are stored, so that the adapter starts by
// changing nothing.
void load_all_shards(RankState& rank, const WeightSource& source, bool is_new_adapter);

}  // namespace ballast
