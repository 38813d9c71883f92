#pragma once

#include "trainer/model/sources.h"

namespace ballast {

// Logs what the user should know about the model before a run: the fields of config.json that are ignored, and the
// tokens in the data that a frozen head can't learn. For a run that keeps older rules for reading its inputs
// (io/rules.h), it also logs what a fresh run would do differently. It reads no weights if `train` has no samples.
void give_model_notices(const Architecture& model, const Config& config, const ModelSources& sources,
                        const Split& train = {});

}  // namespace ballast
