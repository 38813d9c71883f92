#pragma once

#include "checkpoint/manifest.h"
#include "io/config/config.h"

// Which checkpoint a launch may go on from.
namespace ballast::checkpoint {

struct Start {
  fs::path checkpoint;
  Manifest manifest;
  bool is_chosen = false;  // by resume_from_checkpoint, rather than as output_dir's newest
};

// Returns the newest checkpoint whose files are all there.
std::optional<Start> newest_in(const fs::path& run_folder);

// Returns output_dir's newest checkpoint, unless resume_from_checkpoint names one that the run there hasn't gone on
// from. `fresh` disregards output_dir's checkpoints. The result is empty for a run that starts at step 0. It changes
// nothing.
std::optional<Start> find_start(const Config& config, bool fresh);

// Returns the global batch of the run being resumed, if the config sets none. Otherwise it returns 0.
int64_t resumed_global_batch(const Config& config, bool fresh);

// Refuses, with the differences, a launch that would change the run's result. `base_folder` holds the launch's model.
void require_same_run(const Config& config, const Start& start, const RunInfo& now, int64_t total_steps,
                      const fs::path& base_folder);

}  // namespace ballast::checkpoint
