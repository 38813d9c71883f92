#pragma once

#include "checkpoint/run_folder.h"
#include "io/run/run_state.h"
#include "launcher/common/orders.h"
#include "slurm/job_status.h"

// How a run passes from one batch job to the next. The supervisor does that, or in its place a watchdog.
namespace ballast {

// These order the claims on a run's folder (see checkpoint::Lineage). A watchdog may take over from the supervisor that
// it watches, and the supervisor of the requeued job from both.
inline checkpoint::Lineage supervisor_lineage(const std::string& job, int64_t requeues) {
  return {"job-" + job, 2 * requeues};
}
inline checkpoint::Lineage watchdog_lineage(const std::string& job, int64_t requeues) {
  return {"job-" + job, 2 * requeues + 1};
}

// The cause to record for a restart that this fate of the job has brought about.
std::string cause_of(slurm::Fate fate);

// Why a job with this fate must pass the run on, in words that follow "Stopping for". Empty if the job goes on, or has
// ended in a way that calls for no next job.
std::string reason_to_leave(slurm::Fate fate);
inline constexpr std::string_view cancellation = "its cancellation";

// Returns false, with a warning, if Slurm refuses.
bool requeue(const orders::ForWatchdog& job);

// Requeues the job, or submits a follow-up job to start when this one has ended. Records that in `state`, and in the
// run's folder. Returns false, with a warning, if neither worked.
bool hand_over(const orders::ForWatchdog& job, RunState& state);

}  // namespace ballast
