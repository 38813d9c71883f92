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

// Of the saves that the user asked for.
struct SaveCounts {
  int64_t on_disk;
  int64_t to_come;  // at least
};

// Throws an Error with the status does_not_fit if output_dir's file system can't hold those saves and the result. Warns
// if it may not hold the automatic ones too.
void check_disk_space(const Job& job, const Plan& plan, SaveCounts saves);

// The same for a limit on the size of this process's files.
void check_file_size_limit(const Job& job, const Plan& plan, int rank);

}  // namespace ballast
