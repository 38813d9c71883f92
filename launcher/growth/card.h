#pragma once

#include <map>

#include "io/files.h"
#include "slurm/allocation.h"

// In a run that grows over several Slurm jobs, each job describes itself to the leading job on a card: a file in
// launch/jobs that only that job writes. A card doesn't show that its job is still alive, so the leader asks Slurm.
namespace ballast {

struct Card {
  // Writes the card's file. A failure is only a warning.
  void post(const fs::path& run_folder) const;
  void remove(const fs::path& run_folder) const;

  bool operator==(const Card&) const = default;

  std::string job;
  int64_t requeues = 0;
  std::string host;                // that runs its script
  std::vector<slurm::Node> nodes;  // as another job reaches them, and each with its group of cluster.nodes
  std::string leaves_for;          // why the job is about to end; empty until then
  bool needs_substitute = true;    // false if the job was cancelled, or has requeued itself
  bool ends_with_run = false;      // it has seen that the run is over, and needn't be cancelled
};

using Cards = std::map<std::string, Card>;

// Returns the cards by job id. A job that has been requeued may have several, of which only the newest is returned.
Cards read_cards(const fs::path& run_folder);
void remove_cards(const fs::path& run_folder);

}  // namespace ballast
