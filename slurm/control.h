#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/files.h"
#include "io/process.h"

// Calls to Slurm's commands.
namespace ballast::slurm {

struct JobStatus {
  // It is to run, for the first time or again.
  bool is_waiting() const { return state == "PENDING" || state.starts_with("REQUEUE"); }
  bool is_running() const { return state == "RUNNING" || state == "CONFIGURING" || state == "SUSPENDED"; }

  std::string state;
  bool is_batch = false;
  std::optional<double> seconds_left;
  bool is_preempted = false;
  std::vector<std::string> nodes;  // of all its components, less those that Slurm knows to be down
};

// Empty if Slurm has forgotten the job, or can't be asked.
std::optional<JobStatus> query_job(const std::string& job);

// How many GPUs the job has on each of its nodes. Empty if Slurm can't be asked.
std::map<std::string, int> gpus_of_job(const std::string& job);

// Returns the job's id. Throws, with sbatch's own words, if it is refused.
std::string submit_script(const fs::path& script, const Words& arguments);

Finished requeue_job(const std::string& job);
Finished cancel_job(const std::string& job);

// Of the smallest node in a partition, or in any if it is "". Empty if Slurm can't be asked.
std::optional<int> fewest_cpus(const std::string& partition);

}  // namespace ballast::slurm
