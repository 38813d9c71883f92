#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/files.h"
#include "io/process.h"
#include "launcher/common/reports.h"

// What the supervisor tells the programs that it starts. Each kind travels in one variable, as hexadecimal digits:
// mpirun rewrites quotes and colons in a command line, and a remote shell reads it again.
namespace ballast::orders {

inline constexpr const char* variable_name = "BALLAST_ORDERS";
// mpirun's agent (helper::node_shell) passes the ranks' orders on, so its own orders need another variable.
inline constexpr const char* node_shell_variable = "NODE_SHELL_ORDERS_OF_BALLAST";

struct ForRank {
  int64_t launch = 0;  // a later launch of the run has a higher number
  std::string config_name;
  std::string mirror_id;  // set if the launch resumes from the mirror, at `mirror_step`
  int64_t mirror_step = 0;
};

struct ForShepherd {
  Words command;
  Environment environment;     // added to its own
  std::string ranks_of_hosts;  // as "2(x3),1"
  bool binds = true;
  bool on_gpus = false;
};

// For the agent by which mpirun starts its daemons with srun.
struct ForNodeShell {
  std::map<std::string, std::string> other_jobs;  // by node: the job that holds it, if not this one
  bool overlaps = true;
};

struct ForProbe {
  std::string mark;         // a file in the run's folder, which the probe must be able to see
  Environment environment;  // the ranks' variables, which may hide GPUs from them
  std::string run_folder;
  std::string mirror_id;  // of the launch whose copies may yet be rescued
  std::vector<reports::Identity> leftovers;
};

struct ForMirror {
  std::string run_folder;
  std::string id;
  int64_t step = 0;  // the step whose `files` the helper writes into `staging`
  std::vector<std::string> files;
  std::string staging;
  bool removes = false;
};

// What a watchdog, or the supervisor itself, needs to hand the run over to the next batch job.
struct ForWatchdog {
  std::string run_folder;
  std::string job;
  int64_t requeues = 0;
  std::string supervisor_host;
  std::string follow_up_script;
  std::vector<std::vector<std::string>> nodes_of_groups;  // only of a heterogeneous job
};

// The supervisor writes this to a watchdog's stdin to dismiss it. Any other byte says that the supervisor is alive.
inline constexpr char farewell = '.';

template <typename Orders>
std::string pack(const Orders& orders);

// Empty if this process has none.
template <typename Orders>
std::optional<Orders> received(const char* name = variable_name);

// One of the programs in libexec/ballast, and `ballast` itself, of the installation that this process is from.
fs::path program(std::string_view name);
fs::path main_program();

}  // namespace ballast::orders
