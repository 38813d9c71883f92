#pragma once

#include <cstdint>

namespace ballast {

// A seeded shuffle of 0 ... size-1 that takes no memory, and is the same with every compiler and library.
class Permutation {
 public:
  // Each use of the run's seed draws independently of the others.
  enum class Purpose { validation, packing, rows, epoch, sampling };

  Permutation(int64_t size, int64_t seed, Purpose purpose, int64_t repetition = 0);

  int64_t operator()(int64_t index) const;

 private:
  uint64_t size_;
  uint64_t key_;
  int half_bits_;
};

}  // namespace ballast
