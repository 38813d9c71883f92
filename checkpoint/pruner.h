#pragma once

#include <map>
#include <string>

#include "checkpoint/claim.h"

namespace ballast::checkpoint {

// Whether the folder is a pruned checkpoint, which is still there only because it has files that Ballast didn't write.
bool is_pruned(const fs::path& checkpoint);

// Deletes the checkpoints that a run no longer keeps. It remembers those that it has read, so that a save costs the
// same however many are kept.
class Pruner {
 public:
  Pruner(fs::path run_folder, Claim& claim) : run_folder_(std::move(run_folder)), claim_(claim) {}

  // See RunFolder::prune. Those in `spared` count towards the limits, and are never deleted.
  void prune(const std::string& run_id, int64_t limit, int64_t recovery_limit, const std::vector<fs::path>& spared);

 private:
  void catch_up(const std::string& run_id);
  bool confirm(const Saved& saved, const std::string& run_id);
  void remove(const fs::path& checkpoint);

  fs::path run_folder_;
  Claim& claim_;
  std::map<fs::path, Saved> whole_;
};

}  // namespace ballast::checkpoint
