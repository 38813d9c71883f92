#include "launcher/supervisor/slurm_job.h"

#include <algorithm>
#include <utility>

#include "io/host.h"
#include "slurm/control.h"
#include "slurm/handover.h"

namespace ballast {
namespace {

constexpr double seconds_between_queries = 300;  // an administrator may change the limit
constexpr double longest_margin = 60;

}  // namespace

SlurmJob::SlurmJob(const std::optional<slurm::Allocation>& allocation, fs::path run_folder, fs::path follow_up_script,
                   bool may_requeue)
    : id_(allocation ? allocation->job : ""),
      run_folder_(std::move(run_folder)),
      follow_up_script_(std::move(follow_up_script)),
      may_requeue_(may_requeue),
      is_batch_(allocation && variable("ENVIRONMENT") == "BATCH") {
  ask_for_time();
}

void SlurmJob::ask_for_time() {
  const std::optional<slurm::JobStatus> job = slurm::query_job(id_);
  seconds_left_ = job ? job->seconds_left : seconds_left();
  since_asked_ = {};
  if (job) is_batch_ = job->is_batch;
  if (seconds_left_ && margin_ == 0) margin_ = std::min(longest_margin, *seconds_left_ / 4);
}

std::optional<double> SlurmJob::seconds_left() const {
  return seconds_left_ ? std::optional(*seconds_left_ - since_asked_.seconds()) : std::nullopt;
}

bool SlurmJob::is_time_up(double seconds_to_stop) {
  const auto seems_so = [&] { return seconds_left_ && *seconds_left() < seconds_to_stop + margin_; };
  if (since_asked_.seconds() > (seems_so() ? 1 : seconds_between_queries)) ask_for_time();
  return seems_so();
}

bool SlurmJob::is_at_limit() const { return seconds_left_ && *seconds_left() < margin_ / 6; }

bool SlurmJob::is_preempted() {
  if (!is_preempted_) {
    const std::optional<slurm::JobStatus> job = slurm::query_job(id_);
    is_preempted_ = job && job->is_running() && job->is_preempted;
    since_asked_ = {};
    if (job && job->is_running()) seconds_left_ = job->seconds_left;  // the end of the grace time
  }
  return *is_preempted_;
}

void SlurmJob::post_watchdog(const Starter& starter, const Placement& nodes) {
  const std::string own = variable("SLURMD_NODENAME");
  const bool is_posted =
      watchdog_ && !watchdog_->process().ending() && std::ranges::count(nodes, watchdog_host_, &Host::name) > 0;
  if (!can_requeue() || own.empty() || is_posted) return;
  if (watchdog_) watchdog_->process().terminate();
  former_watchdog_ = std::exchange(watchdog_, nullptr);
  const auto other = std::ranges::find_if(nodes, [&](const Host& node) { return node.name != own; });
  if (other == nodes.end()) return;
  watchdog_host_ = other->name;
  watchdog_ = starter.start_watchdog(*other, {run_folder_, id_, own, follow_up_script_});
}

void SlurmJob::tend_watchdog() {
  if (since_beat_.seconds() < 1) return;
  since_beat_ = {};
  if (former_watchdog_ && former_watchdog_->process().ending()) former_watchdog_.reset();
  if (!watchdog_) return;
  watchdog_->process().send("\n");
  for (const std::string& line : watchdog_->process().read_lines()) log::record("watchdog: " + line);
}

bool SlurmJob::hand_over(RunState& state) {
  return can_requeue() && slurm::hand_over(id_, follow_up_script_, run_folder_, state);
}

}  // namespace ballast
