#include "slurm/handover.h"

#include "io/error.h"
#include "io/log.h"
#include "slurm/control.h"

namespace ballast::slurm {

bool hand_over(const std::string& job, const fs::path& follow_up_script, const fs::path& run_folder, RunState& state) {
  state.stage = Stage::queued;
  state.write(run_folder);  // first, as a requeue ends this process
  const Finished requeued = requeue_job(job);
  // A busy controller may have done it without answering in time.
  const std::optional<JobStatus> now = requeued.is_success ? std::nullopt : query_job(job);
  if (requeued.is_success || (now && now->is_waiting())) {
    log::info("Requeued job {}", job);
    return true;
  }
  log::warning("Slurm wouldn't requeue job {}: {}", job, requeued.text());
  if (follow_up_script.empty()) return false;
  try {
    state.slurm_job = submit_script(follow_up_script, Words{"--dependency=afterany:" + job} + state.sbatch_arguments);
  } catch (const Error& error) {
    log::warning("{}", error.what());
    return false;
  }
  state.write(run_folder);
  log::info("Submitted job {} to follow it", state.slurm_job);
  return true;
}

}  // namespace ballast::slurm
