#pragma once

#include "io/config/config.h"
#include "io/hub/hub.h"
#include "io/model/architecture.h"

namespace ballast {

// Where a config's model is on this machine.
struct ModelSources {
  fs::path model;
  fs::path adapter;  // empty without lora_model_dir
};

// Downloads what is missing. The weights come last, so that a model which can't be trained is refused first.
ModelSources fetch_model(const Config& config, hub::Parts parts);

// Reads the model's config.json, and completes the config from the adapter that it starts from.
Architecture describe_model(Config& config, const ModelSources& sources);

}  // namespace ballast
