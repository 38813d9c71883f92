#pragma once

#include "trainer/plan/plan.h"

namespace ballast {

// The space that a run's checkpoints and result take in output_dir.
struct DiskNeeds {
  int64_t each_bytes;   // of one checkpoint
  int64_t each_files;   // in one checkpoint
  int64_t at_once;      // the most checkpoints that exist at once: those kept, and the one being written
  int64_t final_bytes;  // of the run's result

  int64_t total_bytes() const { return each_bytes * at_once + final_bytes; }
};

DiskNeeds disk_needs(const Job& job, const Plan& plan);

// What a run has saved so far, and has still to write. A requested save is a checkpoint that the user asked for. A
// recovery save is one that Ballast makes by itself, to resume from after a failure.
struct SaveCounts {
  int64_t on_disk = 0;  // requested saves that exist
  int64_t to_come = 0;  // requested saves that are certain to follow
  int64_t recovery_on_disk = 0;
  int64_t logged_steps = 0;  // steps that have still to be logged
};

// Throws an Error with the status does_not_fit if output_dir's file system can't hold the requested saves, the logs and
// the result. Returns how many recovery saves can be kept beside them.
int64_t check_disk_space(const Job& job, const Plan& plan, SaveCounts saves);

// Throws an Error with the status does_not_fit if `ulimit -f` is too low for the rank's file in a checkpoint, or for
// its file in offload.folder.
void check_file_size_limit(const Job& job, const Plan& plan, int rank);

}  // namespace ballast
