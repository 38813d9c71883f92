#pragma once

#include <cstdint>
#include <vector>

namespace ballast {

// Which rows form each step. An epoch's order depends on the seed and the epoch alone, and its short last batch is
// kept.
class Batches {
 public:
  Batches(int64_t row_count, int64_t global_batch_size, bool shuffle, int64_t seed);

  int64_t steps_per_epoch() const;

  // `step` counts from 1, and runs on through the epochs.
  std::vector<int64_t> rows_of(int64_t step) const;

 private:
  int64_t row_count_;
  int64_t batch_size_;
  bool shuffle_;
  int64_t seed_;
};

}  // namespace ballast
