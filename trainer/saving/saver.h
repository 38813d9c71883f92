#pragma once

#include "io/progress.h"
#include "trainer/saving/checkpoint_writer.h"
#include "trainer/saving/mirror_writer.h"
#include "trainer/saving/save_clock.h"

namespace ballast {

// Decides when a run saves, and what follows when a save fails. All calls are collective, except `before_update`.
class Saver {
 public:
  using Due = SaveClock::Due;

  Saver(const TrainedState& state, SaveTarget target);

  // Starts a save in the background if one is requested, the step may be the best, or it is time. Also keeps the
  // mirror. Throws if saves keep failing.
  void after_step(const checkpoint::Manifest& manifest, bool is_requested);
  void before_update();

  // For the last step of a launch: tries until the checkpoint is whole, or throws. Returns it on the first rank.
  fs::path save_now(const checkpoint::Manifest& manifest, Due kind);

  // Replaces `save_now` when the hosts change: leaves the step in the mirror, for the next launch. Returns false if the
  // step must be saved to the disk after all.
  bool relay(checkpoint::Manifest manifest);

  void leave_mirror_for_rescue() { mirror_.leave_for_rescue(); }

  // How long saves have held up the worst rank, since the last call.
  double take_waited_seconds();

 private:
  void begin(checkpoint::Manifest manifest, Due kind);
  void mirror(checkpoint::Manifest manifest, Due kind);
  bool may_be_best(const checkpoint::RunPosition& position) const;
  CheckpointWriter::Outcome collect();
  void finish_earlier_save();

  const World& world_;
  bool keeps_best_;
  bool is_writing_best_ = false;
  bool has_lost_best_ = false;  // the best step's save failed, so any evaluated step may be the best on disk
  Stopwatch age_;
  SaveClock clock_;
  double waited_seconds_ = 0;
  SaveTarget target_;
  MirrorWriter mirror_;  // before the writer, so that it stays until a save under way has ended
  CheckpointWriter writer_;
};

}  // namespace ballast
