// What sets an adapter apart from plain LoRA: ranks and scales that differ by module, DoRA's magnitudes, and trained
// rows of the embedding and the head.
#pragma once

#include <cmath>
#include <map>
#include <set>

#include "io/config/config.h"
#include "io/weights/safetensors.h"
#include "trainer/model/architecture.h"

namespace ballast {

struct AdapterShape {
  double scale(bool rank_stabilized) const {
    return alpha / (rank_stabilized ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
  }
  bool operator==(const AdapterShape&) const = default;

  int64_t rank = 0;
  double alpha = 0;
};

// For each of adapted_modules. Refuses a pattern that matches none of them, and what experts and routers can't have.
std::map<std::string, AdapterShape> adapter_shapes(const Architecture& model, const Config& config);

// Whether peft_layers_to_transform lets a module or a parameter be adapted. Refuses a block that the model lacks.
bool is_in_adapted_layer(const Architecture& model, const Config& config, const std::string& name);

// The ids whose rows are trained, by the whole name of the embedding or the head. A tied head has the embedding's.
using TrainedTokens = std::map<std::string, std::vector<int64_t>>;
TrainedTokens trained_tokens(const Architecture& model, const Config& config);

// Whether the job trains one token's row of the embedding's module, or of the head's, in any way.
bool trains_row(const Architecture& model, const Config& config, const std::string& module, int64_t id);

// The names of a module's tensors in PEFT's files.
std::string magnitudes_tensor(const std::string& module);
std::string token_rows_tensor(const std::string& module);

// The value of the first of the patterns under `key` that matches the end of a name, as in PEFT.
double by_pattern(const JsonSettings& saved, const std::string& key, const std::string& name, double otherwise);

// Gives the config what a saved adapter has of the three, once it has that adapter's targets and rank. Refuses a
// disagreement.
void adopt_variants(Config& config, const Architecture& model, const JsonSettings& saved);

}  // namespace ballast
