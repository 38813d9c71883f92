#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ballast {

// One split's samples and rows. Samples go by their numbers among all that were kept.
struct Layout {
  std::vector<int32_t> samples;     // in file order
  std::vector<int32_t> members;     // row after row
  std::vector<int32_t> row_starts;  // into `members`, and then its size
};

struct PackingSettings {
  int64_t row_length;
  bool pack;     // else each sample is a row
  bool shuffle;  // best-fit decreasing or better, with rows in a seeded order; else next-fit in file order
  int64_t seed;
};

// `lengths` has all the kept samples, of which none is longer than a row.
Layout pack_rows(std::vector<int32_t> samples, std::span<const int32_t> lengths, const PackingSettings& settings);

struct Partition {
  std::vector<int32_t> train;
  std::vector<int32_t> validation;
};

// Holds out a seeded choice of the samples, or the last ones. Refuses to leave none for training.
Partition hold_out(int64_t sample_count, double val_set_size, bool shuffle, int64_t seed);

}  // namespace ballast
