#pragma once

#include "io/process.h"
#include "io/run/run_state.h"

// The jobs that a run which grows may ask Slurm for. `submit` works them out, and stores them beside its frozen config,
// so that a leader can queue more without planning again.
namespace ballast {

using Counts = std::vector<int64_t>;  // of the nodes of each group of cluster.nodes

struct Wish {
  struct Group {
    int64_t count = 0;
    int64_t ranks_per_node = 0;
    Words arguments;  // for sbatch, of a further job
  };

  static Wish read(const fs::path& config_file);  // throws InputError
  void write() const;

  fs::path first_script() const;
  fs::path further_script(size_t group) const;
  Counts all_nodes() const;

  // Both return a job that fits the run alone. The first asks for as much of its group as Slurm will give, and the
  // smallest for the fewest nodes that fit.
  RunJob first_job() const;
  RunJob smallest_job() const;
  // Jobs for these nodes. They are small, as Slurm finds room for those sooner, but a large group has only a few.
  std::vector<RunJob> further_jobs(const Counts& lacking) const;
  // Makes a job of one group ask for no more than `most` nodes.
  void shrink(RunJob& job, int64_t most) const;

  fs::path config_file;
  std::vector<Group> groups;
  Words first_arguments;
  Counts first_nodes;
  Counts fewest_nodes;
};

bool covers(const Counts& nodes, const Counts& needed);

// The groups in which a job has nodes, in the order of its components.
std::vector<size_t> groups_in(const Counts& nodes);

// Returns the value of `--name=` among sbatch's arguments, or "" if it isn't there.
std::string value_of(const Words& arguments, const std::string& name);

}  // namespace ballast
