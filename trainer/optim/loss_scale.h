#pragma once

#include <cstdint>

namespace ballast {

// Keeps fp16 gradients from underflowing, with the constants of PyTorch's GradScaler. Without fp16 it stays at 1.
struct LossScale {
  static constexpr double initial = 65536;
  static constexpr double largest = 16777216;
  static constexpr int64_t growth_interval = 2000;

  // After an overflow. Returns false if it can't go lower.
  bool lower() {
    if (!dynamic || value <= 1) return false;
    value /= 2;
    steps_since_overflow = 0;
    return true;
  }

  void count_good_step() {
    if (dynamic && ++steps_since_overflow % growth_interval == 0 && value < largest) value *= 2;
  }

  bool dynamic = false;
  double value = dynamic ? initial : 1;
  int64_t steps_since_overflow = 0;
};

}  // namespace ballast
