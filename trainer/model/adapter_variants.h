// The three ways in which an adapter may go beyond plain LoRA: ranks and scales that differ by module, DoRA's
// magnitudes, and trained rows of the embedding and the head. `saved` is always a PEFT adapter's adapter_config.json.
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

// The rank and alpha of each projection that gets an adapter, by its full name. Refuses a rank or alpha pattern that
// matches no such projection. Also refuses patterns and DoRA on experts and routers, which can't have them.
std::map<std::string, AdapterShape> adapter_shapes(const Architecture& model, const Config& config);

// Whether peft_layers_to_transform lets a module or a parameter be adapted. Refuses a block that the model lacks.
bool is_in_adapted_layer(const Architecture& model, const Config& config, const std::string& name);

// The ids of the tokens whose rows are trained, under the full name of the embedding or the head. The ids of a tied
// head are listed under the embedding.
using TrainedTokens = std::map<std::string, std::vector<int64_t>>;
TrainedTokens trained_tokens(const Architecture& model, const Config& config);

// Whether the job trains token `id`'s row of `module` (the embedding or the head), alone or with the whole table.
bool trains_row(const Architecture& model, const Config& config, const std::string& module, int64_t id);

// The names of a module's tensors in PEFT's files.
std::string magnitudes_tensor(const std::string& module);
std::string token_rows_tensor(const std::string& module);

// `key` holds a map from patterns to numbers, such as rank_pattern. Returns the number of the first pattern that
// matches the end of `name`, as PEFT does, or `otherwise` if none matches.
double by_pattern(const JsonSettings& saved, const std::string& key, const std::string& name, double otherwise);

// Copies a saved adapter's patterns, DoRA setting and trained tokens into the config, and refuses any on which the two
// disagree. The config must already have that adapter's targets and rank.
void adopt_variants(Config& config, const Architecture& model, const JsonSettings& saved);

}  // namespace ballast
