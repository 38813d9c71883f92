// What the reference makes of a run's answers. The run keeps it in one file, with a line for each batch, so that the
// work goes on where it stopped and every later launch uses the same numbers.
#pragma once

#include <optional>
#include <set>

#include "checkpoint/manifest.h"
#include "trainer/comm/world.h"

namespace ballast {

// Its calls are collective, but for `has` and `of`.
class ReferenceScores {
 public:
  // A sample has two: that of its answer, and that of the rejected or the mismatched one.
  static constexpr int64_t slot_of(int64_t sample_number, bool is_second) {
    return 2 * sample_number + (is_second ? 1 : 0);
  }

  // Takes what the run's folder holds for this very run, and what it lacks from `other_folder`, if that isn't empty.
  // Only the first rank gives those, and the `key`, which stands for all that the scores depend on.
  ReferenceScores(const World& world, std::string key, int64_t samples, const fs::path& run_folder,
                  const fs::path& other_folder);

  bool has(int64_t batch) const { return batches_.contains(batch); }
  double of(int64_t slot) const { return scores_[slot]; }

  void add(int64_t batch, const std::vector<std::pair<int64_t, double>>& scores);
  void sync() const;

 private:
  std::string read(const fs::path& file);  // returns the lines that it has taken

  const World& world_;
  std::string key_;
  std::vector<double> scores_;
  std::set<int64_t> batches_;
  std::optional<File> file_;
};

std::string reference_key(const checkpoint::RunInfo& run);

}  // namespace ballast
