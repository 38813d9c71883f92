// What `ballast submit` works out about each job before it queues any.
#pragma once

#include "io/data/prepared.h"
#include "launcher/common/command_line.h"
#include "launcher/submit/job_files.h"

namespace ballast {

// A job that has been planned, and found to fit.
struct Draft {
  Draft(Config given, bool fresh);

  JobFiles files() const { return {config, groups, sizing, seconds_to_stop, exports, grows, profiles}; }

  Config config;     // frozen
  Config completed;  // with what the model settles
  std::optional<Architecture> model;
  std::vector<NodeGroup> groups;
  Sizing sizing;
  double seconds_to_stop = 0;
  Environment exports{{"BALLAST_DEFAULTS", ""}};  // they are in the frozen config
  bool grows = false;
  bool profiles = false;
  bool is_left_alone = false;  // it is a run of a sweep, and is complete or under way
};

// Loads the config, and has this process use the caches that it names.
Config config_to_submit(const ConfigSource& source, bool fresh);

// Refuses a config that the run in its output_dir couldn't resume with. The ranks check the same, but only after the
// wait in the queue.
void check_resumable(const Config& config, bool fresh, const std::optional<PreparedData>& data);

// A draft for each combination of the values of `--sweep`.
std::vector<Draft> draft_sweep(const Arguments& arguments);

}  // namespace ballast
