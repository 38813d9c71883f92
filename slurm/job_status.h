#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

// What Slurm says of a job, and what that means for a run inside it.
namespace ballast::slurm {

// A job is one part, unless it is heterogeneous. Slurm may requeue or end such parts one by one.
struct JobPart {
  // It is to run, for the first time or again.
  bool is_waiting() const { return state == "PENDING" || state == "SPECIAL_EXIT" || state.starts_with("REQUEUE"); }
  bool is_running() const;
  bool is_listed() const { return is_waiting() || is_running() || state == "COMPLETING"; }

  std::string id;
  std::string state;
  std::string reason;
  int64_t requeues = 0;
  std::vector<std::string> nodes;  // less those that Slurm knows to be down
};

enum class Fate {
  running,
  warned,    // Slurm has warned of pre-emption, or has only suspended the job for one
  requeued,  // as a whole
  broken,    // a node was lost: the job has ended, or only some parts were requeued, and those never start
  preempted,
  out_of_time,
  crashed,  // its script has died
  ended,    // cancelled, as a rule
};

struct JobStatus {
  bool any(bool (JobPart::*test)() const) const;
  bool is_waiting() const { return any(&JobPart::is_waiting); }
  bool is_running() const { return any(&JobPart::is_running); }
  bool is_listed() const { return any(&JobPart::is_listed); }
  bool runs_on(const std::string& node) const;
  // Whether the job still holds nodes, though the node that ran its script is gone.
  bool is_headless() const;
  // Whether some parts wait in the queue while others have ended.
  bool is_torn() const;
  // What has become of the job since the start that followed this many requeues.
  Fate fate(int64_t requeues) const;

  std::vector<JobPart> parts;  // the first runs the script; `user` to `is_batch` describe that part
  std::string user;
  std::string name;
  std::string script;
  std::string batch_host;
  bool is_batch = false;
  int64_t preempted_at = 0;  // of any part, by Slurm's clock; also if that only suspended it
  int64_t ends_at = 0;       // a grace time brings this forward, but doesn't change `seconds_left`
  std::optional<double> seconds_left;
};

using JobStatuses = std::map<std::string, JobStatus>;  // by the job's id

// squeue's --Format, and the reading of its answer.
std::string status_format();
JobStatuses read_statuses(const std::string& answer);

}  // namespace ballast::slurm
