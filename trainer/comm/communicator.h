#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "trainer/kernels/matrix.h"

namespace ballast {

// Collectives over a group of ranks, in place on a device's memory, queued on its network stream. Rank i of the group
// owns the elements from edges[i] to edges[i + 1]. Every rank makes the same calls in the same order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Each rank gets every range.
  virtual void gather(Bytes whole, std::vector<int64_t> edges) = 0;
  // Each rank's own range gets the sum over the ranks. The rest is left undefined.
  virtual void reduce(std::span<float> whole, std::vector<int64_t> edges) = 0;
  // Each rank gets the same sum.
  virtual void all_reduce(std::span<float> whole) = 0;
};

}  // namespace ballast
