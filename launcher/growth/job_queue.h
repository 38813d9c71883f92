#pragma once

#include <set>

#include "launcher/growth/card.h"
#include "launcher/growth/wish.h"
#include "slurm/control.h"

namespace ballast {

// Submits and cancels the Slurm jobs of a run that grows, so that together they ask for the nodes that the roster
// wants, and never for more. Only the holder of the supervisor's claim may use it. It writes each change to the run's
// state at once.
class JobQueue {
 public:
  JobQueue(const Wish& wish, fs::path run_folder, RunState& state, std::string own_job = "");

  // Asks Slurm once. Takes the jobs that have ended off the roster, and cancels or shrinks those that would take too
  // much. False if Slurm doesn't answer. `cards` must have been read before, as one may be posted at any time.
  bool review(const Cards& cards);
  // Queues jobs for the nodes that the roster lacks. Throws if Slurm refuses one, once the other groups have theirs.
  void top_up();
  std::string add(RunJob job, const Words& more_arguments = {});

  // Marks a job for `cancel_dismissed`, which leaves it running for as long as it is in use.
  void dismiss(const std::string& id, std::string_view reason);
  // Dismisses a job and lowers the count of nodes that the roster wants, so that no other job takes its place.
  void give_back(const std::string& id, std::string_view reason);
  bool is_dismissed(const std::string& id) const { return dismissed_.contains(id); }
  void cancel_dismissed();

  // These five answer from what Slurm said at the last `review`.
  const slurm::JobStatus& status_of(const std::string& id) const;
  bool is_running(const std::string& id) const { return status_of(id).is_running() && !is_dismissed(id); }
  Counts nodes_of(const RunJob& job) const;  // that it holds, or else asks for
  bool has_ending_job() const { return !ending_.empty(); }
  bool was_cancelled(const std::string& id) const { return cancelled_.contains(id); }

  Counts lacking() const;

 private:
  void review_job(const std::string& id, const Card* card);
  void forget(const std::string& id, const Card* card);
  void want_fewer(const RunJob& job);
  void dismiss_surplus();
  bool trim(RunJob& job, const Counts& room);
  void keep_off_held_nodes(RunJob& job);
  Words nodes_to_avoid(const RunJob& job) const;

  const Wish& wish_;
  fs::path run_folder_;
  RunState& state_;
  Roster& roster_;
  std::string own_job_;
  slurm::JobStatuses statuses_;
  Words held_;
  std::set<std::string> dismissed_;
  std::set<std::string> cancelled_;
  std::map<std::string, Stopwatch> ending_;
};

}  // namespace ballast
