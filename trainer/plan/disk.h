#pragma once

#include "trainer/plan/plan.h"

namespace ballast {

// What a run takes in output_dir.
struct DiskNeeds {
  int64_t each_bytes;
  int64_t each_files;
  int64_t at_once;  // at most: those kept, and the one being written
  int64_t final_bytes;

  int64_t total_bytes() const { return each_bytes * at_once + final_bytes; }
};

DiskNeeds disk_needs(const Job& job, const Plan& plan);

struct SaveCounts {
  int64_t on_disk = 0;  // of those that the user asked for
  int64_t to_come = 0;  // of those, at least
  int64_t recovery_on_disk = 0;
  int64_t logged_steps = 0;  // still to come
};

// Throws an Error with the status does_not_fit if output_dir's file system can't hold those saves, the logs and the
// result. Returns how many recovery saves can be kept beside them.
int64_t check_disk_space(const Job& job, const Plan& plan, SaveCounts saves);

// The same for a limit on the size of this process's files.
void check_file_size_limit(const Job& job, const Plan& plan, int rank);

}  // namespace ballast
