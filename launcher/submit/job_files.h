#pragma once

#include "launcher/submit/sizing.h"
#include "slurm/batch_script.h"

namespace ballast {

// The frozen config and the batch scripts of one submission. Their names come from a checksum of their contents, so a
// new submission doesn't overwrite the files of a job that is still queued.
struct JobFiles {
  JobFiles(const Config& config, const std::vector<NodeGroup>& groups, const Sizing& sizing, double seconds_to_stop,
           const Environment& exports, bool grows, bool profile);

  void write() const;

  bool profiles;  // each launch times its first steps
  fs::path run_folder;
  std::string yaml;
  fs::path config_file;
  slurm::BatchScript script;
  fs::path script_file;
  // For a run that grows, `script` is that of its first job, and each group has one for further jobs.
  std::optional<Wish> wish;
  std::vector<slurm::BatchScript> further_scripts;
};

}  // namespace ballast
