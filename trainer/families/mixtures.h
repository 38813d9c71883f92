// Helpers for the model families that are mixtures of experts.
#pragma once

#include "trainer/families/common.h"
#include "trainer/layers/experts.h"

namespace ballast::families {

// Reads how many experts there are, how many a token chooses, and how many have their weights gathered at once. As in
// transformers, `num_experts` and `num_local_experts` are the same field. `usual_count` is its default.
ExpertsSettings experts_of(const ModelConfig& config, int64_t usual_count, const std::string& inner_size_key);

// Adds one transformer layer, with the branches `first` and `with_experts`, to the model. If the experts are gathered
// in groups, `with_experts` becomes a block of its own.
void add_mixture(Design& model, AnyLayer first, AnyLayer with_experts, const ExpertsSettings& experts);

// The weight of the routers' auxiliary loss. It is 0 without `output_router_logits`.
double balance_weight(const ModelConfig& config);

// Whether a layer of one of Qwen's mixtures has experts, and not a plain MLP.
bool has_experts(const ModelConfig& config, int64_t layer);

// The layout of files that keep each expert's matrices apart, under Qwen's names.
inline const FileLayout qwen_by_expert{.by_expert = {"gate_proj", "up_proj", "down_proj"}};

}  // namespace ballast::families
