#pragma once

#include <algorithm>
#include <cstdint>

#include "io/config/config.h"
#include "trainer/plan/buffer_list.h"

namespace ballast {

// The choices that trade memory for speed. None changes the result, and they are the same on all ranks.
//
// A unit is the weights that the ranks gather at once, such as one block's. A wave is the micro-batches that go through
// the model together, in one forward and one backward pass.
struct Settings {
  Sharding sharding = Sharding::full;
  // How many units keep their weights, and their optimizer state, off the device. The model's last units are offloaded
  // first. Their gradients come first and their weights are needed last, so the host has the most time for them. The
  // optimizer's state is the fp32 master weights, the gradients and the moments.
  Offload offload_parameters, offload_optimizer;
  // How many blocks keep their inputs off the device. The first blocks go first, as their inputs wait the longest.
  Offload offload_activations;
  int64_t row_ranks = 1;          // how many ranks share each row (context parallelism)
  bool rests_last_group = false;  // if the last group of such ranks is smaller than the others, it gets no rows
  bool keep_gathered = false;     // every unit's gathered weights stay on the device between its uses
  int64_t recomputed_blocks = 0;  // this many of the first blocks recompute their activations in the backward pass
  int64_t micro_batch_size = 1;   // in rows
  int64_t wave_size = 1;          // the micro-batches in a wave, on the rank with the most rows
  int64_t mlp_tile_tokens = 0;    // how many tokens an MLP works on at a time
  bool snapshot_to_host = false;  // a save first copies the state that is on a GPU to host memory
  bool room_for_cudnn = false;    // memory is set aside for cuDNN, on the ranks whose attention it could compute
};

// Where a unit keeps one kind of state. `turn` is the unit's place in the order of offloading, from 0.
constexpr Place place_of(Offload offload, int64_t turn) {
  if (turn < offload.disk) return Place::disk;
  return turn < offload.disk + offload.host ? Place::pinned : Place::device;
}

// How many of a rank's `rows` go in wave number `wave`. A rank spreads its rows evenly over the waves, so that it keeps
// pace with the other ranks through all of them.
constexpr int64_t rows_in_wave(int64_t rows, int64_t waves, int64_t wave) {
  return rows / waves + (wave < rows % waves ? 1 : 0);
}

// How a rank's rows of a full batch are cut into waves and micro-batches. All ranks run the same number of waves, so a
// rank with fewer rows than the busiest has smaller waves.
struct Workload {
  Workload(const Settings& settings, int64_t own_rows, int64_t most_rows)
      : rows(own_rows),
        waves(divide_up(most_rows, settings.micro_batch_size * settings.wave_size)),
        micro_batch_rows(std::min(settings.micro_batch_size, divide_up(rows, waves))),
        wave_size(divide_up(rows, settings.micro_batch_size * waves)),
        paced_rows(rows == most_rows ? rows : waves * divide_up(rows, waves)) {}

  int64_t rows;
  int64_t waves;
  int64_t micro_batch_rows;  // at most
  int64_t wave_size;         // the most micro-batches in one of this rank's waves
  int64_t paced_rows;        // `rows`, plus the rows' worth of time that the rank waits in waves that it doesn't fill
};

}  // namespace ballast
