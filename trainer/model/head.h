#pragma once

#include <optional>

#include "trainer/model/layers.h"

namespace ballast {

// The final norm, the output layer and the loss, for labelled tokens only and a chunk of them at a time, so that no
// buffer grows with tokens times vocabulary. Adds to the rank's totals. Given a `gradient_scale`, it also replaces the
// hidden states by the gradient of the summed loss times that.
void run_head(RankState& rank, Layers& layers, const MicroBatch& batch, std::optional<float> gradient_scale);

}  // namespace ballast
