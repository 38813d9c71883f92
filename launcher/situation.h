#pragma once

#include "io/run/run_state.h"
#include "slurm/control.h"

// Works out where a run stands now, from its recorded state, the claims on its folder, and Slurm. No one source is
// enough: the state may be the last word of a process that has since died, and the claims may be silent only because
// the file system is slow.
namespace ballast {

inline slurm::JobId job_of(const RunState& state) { return {state.slurm_job, state.slurm_cluster}; }

Words ids_in(const Roster& roster);

// `status` is what Slurm says of the job, if it could be asked.
void record_job(RunState& state, const slurm::JobId& job, const std::optional<slurm::JobStatus>& status);

// Throws InputError while Slurm lists any part of a job, other than `own_job`, that has the run or may come back to it.
void require_no_other_job(const fs::path& run_folder, const std::string& own_job = "");

// Whether a supervisor or a rank is alive in the folder. It may take a few seconds to tell that none is.
bool is_held(const fs::path& run_folder);

struct Situation {
  explicit Situation(const fs::path& run_folder);

  bool is_active() const { return is_held || is_in_queue || !others.empty() || name == "queued"; }

  bool is_held;
  RunState state;
  std::optional<slurm::JobStatus> job;
  slurm::JobStatuses others;  // of a run that grows: its other jobs that Slurm lists
  bool is_in_queue = false;   // Slurm lists a job that has the run, or may come back to it
  bool is_silent = false;     // that job seems well to Slurm, but nothing is heard from it
  bool may_cancel = false;    // that job isn't a user's own script, which may have gone on to other work
  std::string name;           // the state to show the user, such as "queued" or "interrupted"
  std::string note;           // what the name leaves unexplained
};

}  // namespace ballast
