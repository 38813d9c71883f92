#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "launcher/helper/roles.h"
#include "slurm/control.h"
#include "slurm/handover.h"

namespace ballast::helper {
namespace {

constexpr int seconds_between_looks = 4;

// The supervisor writes each second, so Slurm is asked only when something is amiss.
bool hears_supervisor() {
  pollfd input{STDIN_FILENO, POLLIN, 0};
  if (poll(&input, 1, 1000 * seconds_between_looks) <= 0) return false;
  std::array<char, 4096> beats{};
  if (read(STDIN_FILENO, beats.data(), beats.size()) > 0) return true;
  std::this_thread::sleep_for(std::chrono::seconds(seconds_between_looks));
  return false;
}

}  // namespace

int watchdog(const orders::ForWatchdog& orders) {
  std::signal(SIGPIPE, SIG_IGN);
  while (true) {
    if (hears_supervisor()) continue;
    // The silence may be this node's own trouble. Slurm's word decides.
    const std::optional<slurm::JobStatus> job = slurm::query_job(orders.job);
    if (!job || !job->is_running() || std::ranges::count(job->nodes, orders.supervisor_host) > 0) continue;

    std::signal(SIGTERM, SIG_IGN);
    RunState state = RunState::read(orders.run_folder);
    if (is_stop_requested(orders.run_folder)) return slurm::cancel_job(orders.job).is_success ? 0 : 1;
    state.add_restart(fmt::format("{}, the supervisor's node, was lost", orders.supervisor_host), true);
    if (!slurm::hand_over(orders.job, orders.follow_up_script, orders.run_folder, state)) {
      state.stage = Stage::failed;
      state.error = state.restarts.back().cause + ", and Slurm wouldn't requeue the job. Start it again.";
      state.write(orders.run_folder);
    }
    if (state.slurm_job != orders.job || state.stage == Stage::failed) slurm::cancel_job(orders.job);
    return 0;
  }
}

}  // namespace ballast::helper
