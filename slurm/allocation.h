#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/process.h"

// The job that this process runs in, as Slurm's variables describe it.
namespace ballast::slurm {

struct Node {
  std::string name;
  int group = 0;  // the component of a heterogeneous job
  int cpus = 1;
  int tasks = 0;          // that the job asked for; 0 if it left them open
  std::string other_job;  // the job that holds it, as "17" or "17+1"; empty if that is this process's job

  bool operator==(const Node&) const = default;
};

struct Allocation {
  static std::optional<Allocation> at_hand();
  // Whether this process runs in a job's script or shell, and not as a task or a rank.
  static bool is_at_hand_as_whole();

  // Returns srun's options for a step that gets all that the job has on the `used` nodes, which are of one component.
  // With `overlaps`, the step doesn't wait for other steps.
  Words step_options(std::span<const Node> used) const;
  Words one_task_on(const Node& node) const;
  // How many GPUs the job has on a node. 0 while Slurm can't be asked.
  int gpus_on(const std::string& node) const;

  std::string job;
  int64_t requeues = 0;
  int groups = 1;
  bool has_gpus_per_task = false;
  bool has_gpus_in_all = false;  // sbatch --gpus
  std::vector<Node> nodes;       // as they were when the job began
  bool overlaps = true;
};

// This process's environment, for an srun whose arguments give the step's layout. It leaves out Slurm's variables that
// describe another layout.
Environment step_environment();

// An srun that starts one task on a node, within the job that holds it. Its other options and the command follow.
Invocation srun_on(const Allocation& own, const Node& node);

// This process's environment without the job's variables. sbatch would otherwise pass this job's limits and identity on
// to a new job.
Environment environment_without_job();

// How many tasks the srun that started this process has, and which this is. One, if srun didn't start it or mpirun did:
// mpirun's ranks inherit the variables of its daemons.
struct Task {
  static Task at_hand();

  int number = 0;
  int count = 1;
};

}  // namespace ballast::slurm
