#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ballast {

// Rotary position embeddings (RoPE). The kernels read them from a table, in which each position has a row of cosines
// and then sines.
struct Rotary {
  // If samples can be long enough for LongRoPE's second set of frequencies, the rows for that set follow the others.
  int64_t table_rows(int64_t sequence_len) const { return first_row(sequence_len) + sequence_len; }
  int64_t table_columns() const { return 2 * std::ssize(frequencies); }
  // The row for position 0 of a sample of that length.
  int64_t first_row(int64_t sample_tokens) const {
    return longest_short > 0 && sample_tokens > longest_short ? longest_short : 0;
  }
  // Fills `rows` with whole rows of the table, starting at row `first`.
  void write_table(int64_t first, std::span<float> rows) const;

  bool operator==(const Rotary&) const = default;

  std::vector<float> frequencies;  // one for each rotated pair of dimensions; a head's leading dimensions rotate
  float scale = 1;                 // of the sines and cosines
  bool interleaved = false;        // a pair is two neighbours, and not two that lie half the rotated dimensions apart

  // For LongRoPE: a sample of more than `longest_short` tokens uses `long_frequencies` at all its positions. 0 turns
  // that off.
  int64_t longest_short = 0;
  std::vector<float> long_frequencies;

  // The scale is multiplied by 1 + growth ln(1 + floor(position / growth_interval)).
  float growth = 0;
  int64_t growth_interval = 1;
};

}  // namespace ballast
