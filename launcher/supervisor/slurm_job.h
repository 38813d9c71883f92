#pragma once

#include "io/run_state.h"
#include "launcher/supervisor/starter.h"

namespace ballast {

// The supervisor's dealings with the Slurm job that it runs in. Outside one, it has no time limit and can't requeue.
class SlurmJob {
 public:
  SlurmJob(const std::optional<slurm::Allocation>& allocation, fs::path run_folder, fs::path follow_up_script);

  const std::string& id() const { return id_; }
  bool can_requeue() const { return is_batch_; }

  // Whether a stop that takes this long must begin now.
  bool is_time_up(double seconds_to_stop);
  bool is_past_limit() const;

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
  bool is_batch_ = false;
  std::optional<double> seconds_left_;  // when Slurm was last asked
  Stopwatch since_asked_;
  double margin_ = 0;
  std::unique_ptr<Step> watchdog_;
  std::unique_ptr<Step> former_watchdog_;
  std::string watchdog_host_;
  Stopwatch since_beat_;
};

}  // namespace ballast
