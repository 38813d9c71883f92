#pragma once

#include <array>
#include <map>

#include "trainer/device/device.h"

namespace ballast {

// The streams, and then the calling thread.
constexpr size_t timeline_count = stream_count + 1;
constexpr size_t caller_timeline = stream_count;

// How far each timeline is known to have come.
using VectorClock = std::array<int64_t, timeline_count>;

// Finds two accesses to the same bytes, at least one of them a write, that no event orders: whether or not they happen
// to collide in this run.
class RaceChecker {
 public:
  // Throws Failure. `clock` is the accessing timeline's, which counts this access.
  void check(Access access, size_t timeline, const VectorClock& clock);

  int64_t touched_bytes(ConstBytes region) const;

 private:
  struct History {
    VectorClock written{};
    VectorClock read{};
  };
  using Ranges = std::map<const std::byte*, History>;  // each runs up to the next

  Ranges::iterator split_at(const std::byte* address);

  Ranges ranges_{{nullptr, {}}};
};

}  // namespace ballast
