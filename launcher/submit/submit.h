#pragma once

#include "io/error.h"
#include "io/process.h"
#include "launcher/common/command_line.h"

namespace ballast {

ExitStatus submit(const Arguments& arguments);

// Makes this process use the caches that the config's `cluster.env` gives the ranks.
void use_caches_of(const Config& config);

// The config, with the few threads for its data that suit a login node, unless it gives a number itself.
Config for_login_node(Config config);

// What sbatch is given.
struct Submission {
  fs::path script;
  Words arguments;
};

// `script` is a batch script that `submit` wrote. This writes another for the same run, which asks for only `counts`
// nodes of its groups. Throws if the script is a user's own, or if the run doesn't fit so few.
Submission write_smaller_job(const fs::path& script, const std::vector<int64_t>& counts, const std::string& job_name);

}  // namespace ballast
