#pragma once

#include <set>

#include "launcher/supervisor/handover.h"
#include "launcher/supervisor/watchdogs.h"

namespace ballast {

// The supervisor's dealings with the Slurm job that it runs in. Outside one, it has no time limit and can't requeue.
class SlurmJob {
 public:
  SlurmJob(std::optional<slurm::Allocation> allocation, const fs::path& run_folder, const fs::path& follow_up_script,
           bool may_requeue);
  SlurmJob(const SlurmJob&) = delete;
  SlurmJob& operator=(const SlurmJob&) = delete;
  ~SlurmJob();

  const std::string& id() const { return record_.job; }
  bool can_requeue() const { return is_batch_ && may_requeue_; }
  void record_in(RunState& state) const;

  // Whether the time limit is so near that a stop which takes `seconds_to_stop` must begin now.
  bool is_time_up(double seconds_to_stop);
  // Whether the time limit is so near that the supervisor can't wait any longer for the ranks to stop.
  bool is_at_limit() const;

  void ask_slurm();
  bool has_answer() const { return has_answer_; }  // to the last question
  // Call it after a SIGTERM and `ask_slurm`. Returns whether the signal warns of pre-emption, and if so notes when the
  // grace time ends.
  bool take_warning();
  slurm::Fate fate() const { return fate_; }  // when Slurm last answered

  // Starts the watchdogs and keeps them running, and asks Slurm about the job when one has ended. Returns a signal that
  // a watchdog has received, or 0.
  int tend();

  bool hand_over(RunState& state);
  bool requeue();  // for a job that doesn't lead
  bool is_handed_over() const { return is_handed_over_; }
  // Called as the supervisor ends. Cancels any job that would be left waiting in the queue, unless the run is to go on
  // in it. A job that Slurm has requeued as a whole stays, unless the run `is_final`. The destructor checks once more,
  // as Slurm may requeue the job at any time.
  void clear_queue(const RunState& state, bool is_final);

 private:
  std::optional<double> seconds_left() const;
  void cancel_unwanted();

  std::optional<slurm::Allocation> allocation_;
  orders::ForWatchdog record_;
  bool may_requeue_;
  bool is_batch_ = false;
  bool is_handed_over_ = false;
  bool has_news_ = false;
  bool has_answer_ = false;
  std::optional<slurm::JobStatus> status_;
  slurm::Fate fate_ = slurm::Fate::running;
  std::set<slurm::Fate> unwanted_;  // the fates in which this job is to be cancelled; set by `clear_queue`
  std::optional<int64_t> grace_ends_at_;
  std::optional<double> seconds_left_;  // when Slurm was last asked
  Stopwatch since_asked_;
  double margin_ = 0;
  std::optional<Watchdogs> watchdogs_;
};

}  // namespace ballast
