#pragma once

#include <string>

#include "io/files.h"

namespace ballast::hub {

// Each includes the ones before it.
enum class Parts { config, tokenizer, weights };

// The folder that holds a model's files. `model` is a folder, which is returned as it is, or a name on the Hugging Face
// hub, whose missing `parts` are downloaded into the standard cache. An empty `revision` means main.
fs::path model_folder(const std::string& model, const std::string& revision, Parts parts);

// Like model_folder, for a PEFT adapter: adapter_config.json, and adapter_model.safetensors or else adapter_model.bin.
fs::path adapter_folder(const std::string& adapter);

}  // namespace ballast::hub
