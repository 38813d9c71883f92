#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "io/config/config.h"
#include "trainer/model/architecture.h"

// Finds the modules that a job's LoRA adapter trains, and translates to and from the files of PEFT, Hugging Face's
// library for adapters. To refuse something is to throw an InputError about it.
namespace ballast {

// Tests whether a target in lora_target_modules means a module, given the module's full name. As in PEFT, a plain name
// must be the end of the module's name, and a regular expression must match all of it.
using ModuleMatcher = std::function<bool(const std::string&)>;
ModuleMatcher matcher_of(const Architecture& model, const std::string& target);

// The name of a module's LoRA matrix in PEFT's files. `half` is 'A' or 'B'.
std::string lora_tensor(const std::string& module, char half);

// The name in PEFT's files of a base model's tensor that is trained whole, as one of the modules_to_save.
std::string saved_tensor(const std::string& name);

// The full names of the modules in lora_modules_to_save. Refuses any but the embedding, the head and norms.
std::set<std::string> saved_modules(const Architecture& model, const Config& config);

// The full names of the modules that get adapters. Refuses a target that is neither a projection in a block, nor a name
// for a router or for experts (see parameter_adapters.h).
std::set<std::string> adapted_modules(const Architecture& model, const Config& config);

// These two give the lists of modules for adapter_config.json. A projection that is adapted in every block is listed
// once, by its short name. Both lists have full names if the files hold another model too, such as a vision tower,
// whose modules' names end alike. The targets also have full names in a model with experts, as PEFT might take a short
// name to mean the experts.
std::vector<std::string> peft_targets(const Architecture& model, const std::set<std::string>& modules);
std::vector<std::string> peft_saved_modules(const Architecture& model, const Config& config);

// If lora_modules_to_save calls the head lm_head, and the family allows that name, renames the model's head to match.
void choose_head_name(const std::vector<std::string>& saved_modules, Architecture& model);

// A PEFT adapter's adapter_model.safetensors, or failing that, its adapter_model.bin.
fs::path adapter_weights_file(const fs::path& adapter_folder);

// Refuses, by name, a field of the adapter's config that is neither honoured nor harmless.
void check_adapter(const Architecture& model, const fs::path& adapter_folder);

// Whether the job trains the whole of `module`, which is the embedding or the head.
bool trains_table(const Architecture& model, const Config& config, const std::string& module);

// For a message: the line that a config needs in order to train both the embedding and the head. It sets
// lora_modules_to_save for a job with LoRA, and otherwise unfrozen_parameters.
std::string setting_to_train_rows(const Architecture& model, const Config& config);

// For a job that starts from a saved PEFT adapter: fills in the LoRA settings that the config leaves unset from that
// adapter, and refuses a setting on which the two disagree.
void adopt_adapter(Config& config, Architecture& model, const fs::path& adapter_folder);

}  // namespace ballast
