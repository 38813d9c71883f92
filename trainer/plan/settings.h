#pragma once

#include <algorithm>
#include <cstdint>

#include "io/config/config.h"
#include "trainer/plan/buffer_list.h"

namespace ballast {

// The choices that trade memory for speed. None changes the result. They are the same on all ranks.
struct Settings {
  Sharding sharding = Sharding::full;
  // The last units are offloaded first. Their gradients come first and their weights are needed last, so the host has
  // the most time for them. The optimizer's state is the masters, the gradients and the moments.
  Offload offload_parameters, offload_optimizer;
  Offload offload_activations;    // of the first blocks, whose inputs wait the longest
  int64_t row_ranks = 1;          // that share each row
  bool rests_last_group = false;  // a last group that is smaller than the others gets no rows
  bool keep_gathered = false;
  int64_t recomputed_blocks = 0;  // the first ones
  int64_t micro_batch_size = 1;
  int64_t wave_size = 1;  // on the rank with the most rows
  int64_t mlp_tile_tokens = 0;
  bool snapshot_to_host = false;  // of state that is on a GPU, for each save
  bool room_for_cudnn = false;    // on the ranks whose attention it could take
};

// Where a unit keeps one kind of state, if `turn` units are offloaded before it.
constexpr Place place_of(Offload offload, int64_t turn) {
  if (turn < offload.disk) return Place::disk;
  return turn < offload.disk + offload.host ? Place::pinned : Place::device;
}

// A rank spreads its rows evenly over the waves, so that it keeps pace with the others through all of them.
constexpr int64_t rows_in_wave(int64_t rows, int64_t waves, int64_t wave) {
  return rows / waves + (wave < rows % waves ? 1 : 0);
}

// How a rank's rows of a whole global batch are cut up. A rank with fewer rows than the busiest has smaller waves.
struct Workload {
  Workload(const Settings& settings, int64_t own_rows, int64_t most_rows)
      : rows(own_rows),
        waves(divide_up(most_rows, settings.micro_batch_size * settings.wave_size)),
        micro_batch_rows(std::min(settings.micro_batch_size, divide_up(rows, waves))),
        wave_size(divide_up(rows, settings.micro_batch_size * waves)),
        paced_rows(rows == most_rows ? rows : waves * divide_up(rows, waves)) {}

  int64_t rows;
  int64_t waves;
  int64_t micro_batch_rows;
  int64_t wave_size;
  int64_t paced_rows;  // with those whose time it spends waiting, in waves that its own don't fill
};

}  // namespace ballast
