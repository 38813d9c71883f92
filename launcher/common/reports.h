#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "checkpoint/mirror.h"
#include "io/activity.h"
#include "io/error.h"
#include "io/log.h"

// What ranks and their helpers tell the supervisor. Reports travel as tagged lines in srun's or mpirun's own output, so
// no port is opened and no file system is involved.
namespace ballast::reports {

constexpr double beat_seconds = 0.5;

// Begins the line in which a rank of `ballast doctor` lists its GPUs.
constexpr std::string_view roll_call = "sees these GPUs: ";

// A process of some host: its id, and its start time, so that a later one with that id isn't taken for it.
using Identity = std::pair<int, std::string>;

// A rank's heartbeat, with a copy of its Activity (io/activity.h). A watchdog also sends one, to pass on a signal.
struct Beat {
  Phase phase = Phase::starting;
  int64_t step = 0;
  int64_t total_steps = 0;
  int64_t collectives = 0;
  int64_t work = 0;
  double save_seconds = 0;
  int signal = 0;  // the first that asked it to stop
  int64_t node_collectives = 0;
  double planned_step_seconds = 0;
};

struct Message {
  log::Level level = log::Level::info;
  std::string text;
};

// How a launch ended. With `is_shared`, the first rank speaks for all ranks, after it has written summary.json.
// Otherwise one rank reports an error of its own.
struct Result {
  ExitStatus status = ExitStatus::done;
  std::string error;
  bool is_shared = false;
  int64_t step = 0;
  bool is_alone = false;  // MPI has made each task a world of its own
};

// From the shepherd that starts a rank, and from a probe.
struct Hello {
  std::vector<Identity> processes;
  std::string cpus;
};

struct Alive {
  bool is_rank_suspended = false;
};

struct Output {
  std::string line;  // that the rank's libraries or its wrapper wrote
};

struct Exit {
  int code = 0;
  int signal = 0;
  bool was_out_of_memory = false;
};

// From a probe.
struct Findings {
  bool sees_run_folder = false;
  bool was_given_gpus = false;
  int gpus = 0;
  int slurm_gpus = 0;  // that Slurm gave the probe's step
  std::string gpu_name;
  int64_t host_memory = 0;    // that a rank could use
  int64_t shared_memory = 0;  // that is free in /dev/shm
  std::map<std::string, std::string> interfaces;
};

// From the helper that looks after a host's part of the mirror.
struct Mirrored {
  std::vector<checkpoint::MirrorCopy> copies;
  std::vector<std::string> rescued;  // the files that it has checked, and written to the disk
  std::string error;                 // that kept it from writing the others
};

using Report = std::variant<Beat, Message, Result, Hello, Alive, Output, Exit, Findings, Mirrored>;

// Whole lines, each short enough that no launcher splits it.
std::string encode(int rank, const Report& report);
// To stdout. Thread-safe.
void send(int rank, const Report& report);

struct Received {
  int rank = -1;
  Report report;
};

class Decoder {
 public:
  // Takes one line of srun's or mpirun's output, and returns the reports that it completes. Text that isn't a report
  // becomes an Output of rank -1. The launcher may put a label before a report's tag.
  std::vector<Received> add(std::string_view line);

 private:
  std::map<int, std::string> unfinished_;
};

}  // namespace ballast::reports
