#pragma once

#include "io/config/config.h"
#include "trainer/model/sources.h"

namespace ballast {

// Warns if the run ignores an adapter that lies in the base model's folder. Also warns if the run lacks the added
// tokens, or the chat template, that the adapter in lora_model_dir was trained with.
void give_adapter_notices(const Config& config, const ModelSources& sources);

}  // namespace ballast
