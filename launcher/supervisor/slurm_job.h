#pragma once

#include "io/run_state.h"
#include "launcher/supervisor/starter.h"

namespace ballast {

// The supervisor's dealings with the Slurm job that it runs in. Outside one, it has no time limit and can't requeue.
class SlurmJob {
 public:
  SlurmJob(const std::optional<slurm::Allocation>& allocation, fs::path run_folder, fs::path follow_up_script,
           bool may_requeue);

  const std::string& id() const { return id_; }
  bool can_requeue() const { return is_batch_ && may_requeue_; }

  // Whether a stop that takes this long must begin now.
  bool is_time_up(double seconds_to_stop);
  // Whether there is no more time to wait for it.
  bool is_at_limit() const;
  // After a SIGTERM: whether it warns of pre-emption. If not, the job has been cancelled or requeued, or is out of
  // time.
  bool is_preempted();

  // Keeps a watchdog on another of these nodes than the supervisor's.
  void post_watchdog(const Starter& starter, const Placement& nodes);
  void tend_watchdog();
  bool hand_over(RunState& state);

 private:
  void ask_for_time();
  std::optional<double> seconds_left() const;

  std::string id_;
  fs::path run_folder_;
  fs::path follow_up_script_;
  bool may_requeue_;
  bool is_batch_ = false;
  std::optional<bool> is_preempted_;
  std::optional<double> seconds_left_;  // when Slurm was last asked
  Stopwatch since_asked_;
  double margin_ = 0;
  std::unique_ptr<Step> watchdog_;
  std::unique_ptr<Step> former_watchdog_;
  std::string watchdog_host_;
  Stopwatch since_beat_;
};

}  // namespace ballast
