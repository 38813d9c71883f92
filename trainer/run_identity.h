#pragma once

#include "checkpoint/manifest.h"
#include "trainer/inputs.h"

namespace ballast {

// What the checkpoints of a new run say about it.
checkpoint::RunInfo describe_run(const Inputs& inputs);

// The newest manifest in the folder that can be read.
std::optional<checkpoint::Manifest> newest_manifest(const fs::path& run_folder);

// The global batch that a config without one keeps from the run in its output_dir. 0 if there is none.
int64_t resumed_global_batch(const Config& config);

// Refuses to resume a run with anything that would change its result, but for more steps, and shows the difference.
void require_same_run(const Config& config, const checkpoint::Manifest& saved, const checkpoint::RunInfo& now,
                      int64_t total_steps);

}  // namespace ballast
