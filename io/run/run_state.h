#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/files.h"

// What a run's folder records of its launches, in launch/state.json, and the request to stop.
namespace ballast {

inline fs::path launch_folder(const fs::path& run_folder) { return run_folder / "launch"; }
inline fs::path log_folder(const fs::path& run_folder) { return run_folder / "logs"; }

enum class Stage { unknown, queued, starting, running, restarting, stopping, stopped, completed, failed };

std::string_view name_of(Stage stage);
inline bool is_over(Stage stage) { return stage >= Stage::stopped; }

struct Restart {
  // These two are special values of `steps_repeated`. Release 0.1.0 didn't record it, so its restarts are `unknown`.
  static constexpr int64_t unknown = -2;
  static constexpr int64_t pending = -1;  // until the next launch starts

  std::string time;  // UTC
  int64_t step = 0;
  std::string cause;
  bool is_failure = false;
  int64_t steps_repeated = unknown;
};

// One of the Slurm jobs of a run that grows.
struct RunJob {
  std::string id;
  std::string script;                  // as Slurm lists it
  std::vector<std::string> arguments;  // that sbatch was given
  std::vector<int64_t> nodes;          // the most that it asks for, of each group of cluster.nodes
  std::vector<std::string> excluded;   // the nodes that it has been told to keep off
  bool fits_alone = false;
  bool is_in_use = false;  // ranks may be on its nodes, or their mirror

  bool operator==(const RunJob&) const = default;
};

// What a run that grows has asked of Slurm. A job belongs to the run for as long as it stands here.
struct Roster {
  RunJob* find(const std::string& id);
  bool has(const std::string& id) const;
  void drop(const std::string& id);

  bool operator==(const Roster&) const = default;

  std::vector<RunJob> jobs;
  std::vector<int64_t> wanted;  // of each group: cluster.nodes, less what has been cancelled or given back
  bool was_cut_down = false;    // somebody has cancelled one of the run's jobs
  bool has_spanned = false;     // ranks in several jobs have reached each other
  bool keeps_to_one_job = false;
  double seconds_to_stop = 0;  // as measured by the job that leads a growing run (docs/growing.md)
};

// Written by whoever is in charge: `submit`, the supervisor, or the first rank of a plain `train`.
struct RunState {
  // A file that is missing or damaged reads as a run that never started: no work depends on it.
  static RunState read(const fs::path& run_folder);
  // Warns, once, if it can't.
  void write(const fs::path& run_folder) const;

  void add_restart(std::string cause, bool is_failure);
  // Call it when a launch starts from `saved_step`. It fills in `steps_repeated` of the restarts that are still
  // pending.
  void go_on_from(int64_t saved_step);

  Stage stage = Stage::unknown;
  std::string slurm_job;
  std::string slurm_cluster;
  // These three tell the job from another that has the same number.
  std::string slurm_user;
  std::string slurm_name;
  std::string slurm_script;
  std::string fresh_job;  // the Slurm job that has had its --fresh, and mustn't have it again when it is requeued
  int64_t step = 0;
  int64_t total_steps = 0;
  int64_t ranks = 0;
  std::vector<std::string> hosts;
  std::vector<Restart> restarts;
  int64_t failures = 0;                       // since the user last started the run
  int64_t idle_jobs = 0;                      // jobs in a row that were requeued with no new checkpoint
  std::vector<std::string> sbatch_arguments;  // what a follow-up job needs besides its script
  std::string error;
  Roster roster;
};

void request_stop(const fs::path& run_folder);
bool is_stop_requested(const fs::path& run_folder);
void withdraw_stop_request(const fs::path& run_folder);

// The supervisor sets this flag, in the run's folder, for a change of hosts. While it is set, ranks that are told to
// stop may leave their state in the mirror, for the next launch, and needn't save it to the disk.
void allow_relay(const fs::path& run_folder, bool is_allowed);
bool is_relay_allowed(const fs::path& run_folder);

}  // namespace ballast
