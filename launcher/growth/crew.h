#pragma once

#include "checkpoint/claim.h"
#include "launcher/growth/job_queue.h"
#include "launcher/supervisor/hosts.h"

// A run that grows holds several Slurm jobs at once (docs/growing.md). The job that holds the supervisor's claim leads,
// and starts ranks on the nodes of all. The roster, in the run's state, lists the jobs.
namespace ballast {

// What one job of a run that grows knows of itself, whether it leads or stands by.
struct Membership {
  Wish wish;
  Card card;
  bool is_enrolled = false;   // the job is on the run's roster; a leader that isn't starts a new roster
  bool has_stood_by = false;  // while another job led
};

// The leader's view of the run's other jobs: which nodes they offer, and which are about to leave. It reads their cards
// each second, and asks Slurm only when one has changed or something is amiss.
class Crew {
 public:
  Crew(Membership& own, const fs::path& run_folder, RunState& state, const checkpoint::Claim& claim);

  // Starts a new roster with only the leader's own job. It is for a leader that isn't enrolled.
  void found(const std::string& script);
  // Records in the run's state why the previous leader went, unless that leader handed the run over itself.
  void note_takeover();
  // Ends what an earlier leader may have left running on the jobs' nodes.
  void clear_steps();

  // Reads the cards and asks Slurm, if either is due. `is_worried` means that a node which Slurm last listed doesn't
  // answer, so Slurm is asked more often.
  void tend(bool is_worried);
  void look();  // asks Slurm now
  bool has_answer() const { return has_answer_; }
  void ask_for_more();

  std::vector<Host> hosts() const;  // of the other jobs that run, and mean to stay
  bool expects_arrival() const;     // a job has just started, and is yet to post its card
  Words other_jobs() const;
  Words other_running_jobs() const;
  std::string job_of(const Host& host) const;
  size_t group_of(const Host& host) const;
  // Renames each host to its seat (see `seats_of` in hosts.h). A host keeps its seat from one launch to the next.
  Placement as_seats(Placement placement);

  void note_use(const Placement& placement);
  // Why a job that the ranks use is leaving, such as "job 7 left for the time limit". Empty if none is.
  std::string departure() const;
  // Waits briefly for a departure that explains a signal which the ranks have had. Returns it, or "" if there is none.
  std::string await_departure();

  void announce_leaving(const std::string& reason, bool needs_substitute);
  void keep_to_one_job(const std::string& reason);
  // For when the run doesn't fit the nodes of its running jobs. Dismisses the other running jobs, and returns the id of
  // a job that fits the run alone, which it queues if need be. That may be the leader's own job, which the caller then
  // requeues. Returns "" if a new job would undo a user's cancellation. Throws if Slurm refuses the job.
  std::string regroup();
  // Cancels the run's other jobs when the run is over, except those whose cards say that they are ending by themselves.
  void disband();

  JobQueue& queue() { return queue_; }
  const Wish& wish() const { return own_.wish; }

 private:
  bool is_present(const Card& card) const;
  bool is_settled() const;
  std::pair<const Card*, const Host*> find(const Host& host) const;

  Membership& own_;
  fs::path run_folder_;
  RunState& state_;
  const checkpoint::Claim& claim_;
  JobQueue queue_;
  Cards cards_;
  Cards used_;                                 // the other jobs in use, as the ranks started
  std::map<std::string, Stopwatch> arriving_;  // the jobs that run, and have no card
  std::map<std::string, std::string> hosts_of_seats_;
  bool has_answer_ = false;
  bool has_news_ = false;
  int worried_looks_ = 0;
  int recent_requests_ = 0;
  Stopwatch since_read_;
  Stopwatch since_looked_;
  Stopwatch since_request_;
};

}  // namespace ballast
