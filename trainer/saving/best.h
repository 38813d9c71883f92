#pragma once

#include "checkpoint/run_folder.h"

// Chooses the checkpoint with the lowest evaluation loss as a run's result, for load_best_model_at_end.
namespace ballast {

std::vector<checkpoint::Saved> candidates_for_best(const fs::path& output_dir, const checkpoint::Manifest& now);

// Writes final/ from the whole checkpoint with the lowest evaluation loss. Returns false if none was evaluated.
bool write_best_as_final(checkpoint::RunFolder& folder, const fs::path& output_dir, const checkpoint::Manifest& now);

}  // namespace ballast
