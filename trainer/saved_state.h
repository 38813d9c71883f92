#pragma once

#include "checkpoint/run_folder.h"
#include "trainer/learner.h"

namespace ballast {

// Moves a learner's state between the ranks' memory and a run's checkpoints. Its calls are collective.
class SavedState {
 public:
  // `folder` is null on all but the first rank.
  SavedState(RankState& rank, Learner& learner, checkpoint::RunFolder* folder);

  // Loads the newest checkpoint that is whole, whatever ranks wrote it, and sets damaged newer ones aside. Returns its
  // manifest, or nothing if the run has no checkpoint.
  std::optional<checkpoint::Manifest> resume();

  // `manifest` needs the run's id and the position on all ranks, and the rest on the first.
  void save(const checkpoint::Manifest& manifest, const checkpoint::Attachments& attachments);

  const fs::path& newest() const { return newest_; }  // on the first rank

 private:
  checkpoint::Manifest load(const fs::path& path, bool& damaged);

  RankState& rank_;
  Learner& learner_;
  checkpoint::RunFolder* folder_;
  fs::path newest_;
};

}  // namespace ballast
