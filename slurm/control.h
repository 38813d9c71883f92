#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/files.h"
#include "io/process.h"
#include "slurm/job_status.h"

// Calls to Slurm's commands.
namespace ballast::slurm {

struct JobId {
  std::string number;
  std::string cluster;  // empty is the one that Slurm's commands reach by themselves
};

// Empty if Slurm has forgotten the job, or can't be asked.
std::optional<JobStatus> query_job(const JobId& job);

// In one call. The jobs that Slurm has forgotten are left out. Empty if it can't be asked. For several jobs and no
// `user`, squeue would fetch the whole cluster's queue.
std::optional<JobStatuses> query_jobs(const Words& numbers, const std::string& cluster = "",
                                      const std::string& user = "");

// How many GPUs the job has on each of its nodes. Empty if Slurm can't be asked.
std::map<std::string, int> gpus_of_job(const std::string& job);

// Throws, with sbatch's own words, if the job is refused. While the controller is busy, sbatch tries for `seconds`.
JobId submit_script(const fs::path& script, const Words& arguments, double seconds = 600);
// Whether sbatch would take a job, and the nodes that are up could run it. Nothing is queued.
Finished try_submitting(const Words& arguments);

// From what try_submitting returned: how long Slurm expects the job to wait. Empty if it doesn't say.
std::optional<double> seconds_to_start(const Finished& answer);

// Whether Slurm expects that it would start such a job at once.
bool would_start_now(const Words& arguments);

Finished requeue_job(const JobId& job);
Finished cancel_job(const JobId& job);
// `setting` is one of `scontrol update`, such as NumNodes=2.
Finished update_job(const JobId& job, const std::string& setting);
// Kills those steps of the jobs that have one of the names, and waits briefly for them to go.
void kill_steps(const Words& jobs, const Words& names);

struct NodeStatus {
  bool is_down() const;
  bool is_usable() const;  // for a new job

  std::string state;
  std::string gres;
  int64_t memory = 0;
};

// Empty if Slurm can't be asked.
std::map<std::string, NodeStatus> query_nodes(const std::vector<std::string>& names);

// A node as a member of one partition.
struct PartitionNode {
  std::string partition;
  NodeStatus status;
  std::string features;  // with commas between them
  std::string time_limit;
  std::optional<int64_t> most_nodes;  // that a job may have
};

// The nodes of the partitions that this user sees and that are up. Throws Failure if Slurm can't be asked.
std::vector<PartitionNode> query_partitions();

// The settings that `scontrol show WHAT...` prints as NAME=VALUE. Empty if Slurm can't be asked.
std::map<std::string, std::string> show(const Words& what);

// The CPU count of the smallest node in a partition, or in any partition if it is "". Empty if Slurm can't be asked.
std::optional<int> fewest_cpus(const std::string& partition);

}  // namespace ballast::slurm
