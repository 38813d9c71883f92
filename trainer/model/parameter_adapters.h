// LoRA for routers and experts. transformers holds their weights as plain parameters and not as linear modules, so PEFT
// adapts them through `target_parameters`.
//
// Each expert has its own A and B matrices. Ballast keeps them as [experts, rank, inputs] and [experts, outputs, rank].
// PEFT, from 0.19 on, has the same A as [experts * rank, inputs], and B as [outputs, rank * experts].
#pragma once

#include <map>
#include <mutex>

#include "io/config/config.h"
#include "io/weights/safetensors.h"
#include "trainer/model/architecture.h"

namespace ballast {

// The full names of the parameters that get adapters, each with its rank. A config may name the experts by their older
// names, from when the gate and the up projection were separate modules. Each of those had the config's rank, so the
// parameter that holds both then gets twice that rank, as in PEFT.
std::map<std::string, int64_t> adapted_parameters(const Architecture& model, const Config& config);

// Whether a target in lora_target_modules means a router, or means experts by an older name.
bool names_parameter(const Architecture& model, const std::string& target);

// The module name under which a parameter's adapter is stored: in a checkpoint, and in PEFT's files. If two parameters
// of one module are adapted, PEFT wraps the first twice, which adds ".base_layer" to its name.
std::string own_module_of(const std::string& parameter);
std::string peft_module_of(const std::string& parameter, const std::vector<std::string>& all_adapted);

// Sets the config's targets so that they adapt the same parameters as a saved adapter, with the same ranks, or else
// refuses the adapter. `saved` is its adapter_config.json. Returns the names of those parameters' A and B in its file.
std::vector<std::string> adopt_parameters(Config& config, const Architecture& model, const JsonSettings& saved,
                                          const WeightFiles& weights);

// Reads the experts' B matrices from PEFT's tensor, in Ballast's order of elements. Any piece needs some of every
// stored row, so the tensor that was read last is kept whole in memory. Thread-safe.
class ExpertsB {
 public:
  void read(const WeightFiles& weights, const std::string& name, const Shape& own_shape, int64_t first,
            std::span<float> into);

 private:
  std::mutex reading_;
  std::string name_;
  std::vector<float> stored_;
};

}  // namespace ballast
