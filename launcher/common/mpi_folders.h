#pragma once

#include <optional>

#include "io/leftovers.h"
#include "io/process.h"

// Open MPI's files outlive a process that is killed, and its names don't tell Ballast's from another program's. So it
// is given folders of Ballast's own, which a later run can remove.
namespace ballast {

// A rank's folder for MPI's files. The rank keeps it from before MPI starts until after MPI has ended.
class RankFolder {
 public:
  RankFolder();

 private:
  std::optional<TemporaryFolder> folder_;
};

// The folder for one run of mpirun. The constructor makes it the TMPDIR of `environment`.
class MpirunFolder {
 public:
  explicit MpirunFolder(Environment& environment);

  const fs::path& path() const { return folder_.path(); }

 private:
  TemporaryFolder folder_;
};

// Restores the user's own TMPDIR in a process that mpirun has started with an MpirunFolder.
void leave_mpirun_folder();

// Removes the temporary folders that Ballast's dead processes have left on this host.
void remove_mpi_leftovers();

}  // namespace ballast
