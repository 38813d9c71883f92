#pragma once

#include <string>

#include "io/run_state.h"

namespace ballast::slurm {

// Lets the run go on in another allocation: requeues the job or, where Slurm won't, submits `follow_up_script` (unless
// it is empty) to start when the job has ended. Records that in `state`, and in the run's folder. Returns false, with a
// warning, if neither worked.
bool hand_over(const std::string& job, const fs::path& follow_up_script, const fs::path& run_folder, RunState& state);

}  // namespace ballast::slurm
