#pragma once

#include <future>

#include "checkpoint/run_folder.h"
#include "io/run/metrics.h"
#include "trainer/saving/trained_state.h"

namespace ballast {

// Where a launch saves, and what goes with each save. Only the first rank sets the first four members.
struct SaveTarget {
  checkpoint::RunFolder* folder = nullptr;
  MetricsFile* metrics = nullptr;
  checkpoint::Attachments attachments;
  int64_t recovery_saves_kept = 0;
  bool is_supervised = false;  // a supervisor can rescue a mirror, so one is worth keeping
  std::string mirror_id;       // of the mirror that the launch has gone on from, if it has
};

// Writes, commits and prunes one checkpoint at a time, on a thread of its own. The ranks' threads agree among
// themselves, so a commit never waits for a step to end. Destroying it waits for the save.
class CheckpointWriter {
 public:
  struct Outcome {
    int64_t step = 0;
    double seconds = 0;
    fs::path checkpoint;    // on the first rank
    std::string error;      // on all ranks; empty if it was saved
    bool is_fatal = false;  // on all ranks: the folder is gone, or another launch has it
  };

  CheckpointWriter(const TrainedState& state, const SaveTarget& target);  // collective

  // Collective. The last save must have been collected.
  void begin(const checkpoint::Manifest& manifest);
  // Until this returns, the weights and the optimizer's state mustn't change.
  void wait_until_read() const;

  bool has_begun() const { return save_.valid(); }
  bool is_writing() const;  // on this rank
  Outcome collect();        // waits

 private:
  class Release;

  Outcome save(const checkpoint::Manifest& manifest, std::vector<HeldArray> arrays, std::promise<void> read) const;
  void prune() const;

  TrainedState state_;
  const SaveTarget& target_;
  std::unique_ptr<World> world_;  // the thread's
  std::future<void> read_;
  std::shared_future<Outcome> save_;  // last, so that the thread ends first
};

}  // namespace ballast
