#pragma once

#include <algorithm>
#include <cstdint>

#include "io/config/config.h"
#include "trainer/plan/limits.h"

namespace ballast {

// The choices that trade memory for speed. None changes the result. They are the same on all ranks.
struct Settings {
  Sharding sharding = Sharding::full;
  bool offload_parameters = false;
  bool offload_optimizer = false;  // masters, gradients and moments
  bool offload_activations = false;
  bool keep_gathered = false;
  int64_t recomputed_blocks = 0;  // the first ones
  int64_t micro_batch_size = 1;
  int64_t wave_size = 1;  // on the rank with the most rows
  int64_t mlp_tile_tokens = 0;
};

// How a rank's rows of a whole global batch are cut up. A rank with fewer rows than the busiest has smaller waves, so
// that it keeps pace through all of them.
struct Workload {
  Workload(const Settings& settings, int64_t own_rows, int64_t most_rows)
      : rows(own_rows),
        micro_batch_rows(std::min(settings.micro_batch_size, rows)),
        waves(divide_up(most_rows, settings.micro_batch_size * settings.wave_size)),
        wave_size(divide_up(rows, settings.micro_batch_size * waves)) {}

  int64_t rows;
  int64_t micro_batch_rows;
  int64_t waves;
  int64_t wave_size;
};

}  // namespace ballast
