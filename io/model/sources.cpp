#include "io/model/sources.h"

#include "io/model/adapter.h"

namespace ballast {

ModelSources fetch_model(const Config& config, hub::Parts parts) {
  ModelSources sources{hub::model_folder(config.base_model, config.revision_of_model, hub::Parts::config)};
  if (config.lora && !config.lora->start_from.empty()) sources.adapter = hub::adapter_folder(config.lora->start_from);
  if (parts == hub::Parts::config) return sources;
  Config completed = config;
  const Architecture model = describe_model(completed, sources);
  adapted_modules(model, completed);
  saved_modules(model, completed);
  sources.model = hub::model_folder(config.base_model, config.revision_of_model, parts);
  return sources;
}

Architecture describe_model(Config& config, const ModelSources& sources) {
  Architecture model = read_architecture(sources.model, config.data.sequence_len);
  if (!sources.adapter.empty()) adopt_adapter(config, model, sources.adapter);
  return model;
}

}  // namespace ballast
