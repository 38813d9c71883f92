#pragma once

#include <memory>
#include <utility>

#include "trainer/kernels/matrix.h"
#include "trainer/plan/limits.h"

namespace ballast::gpu {

// Keeps LibTorch's allocations inside planned memory. While a Scratch exists, the LibTorch operators that this thread
// calls allocate from its buffer, end to end. Nothing is freed, so nothing fragments. All the operators work on one
// stream, so the next Scratch can reuse the same memory.
class Scratch {
 public:
  // With `strict`, an operator that finds no room fails. Without it, the operator gets memory elsewhere.
  Scratch(Bytes buffer, bool strict) : outer_(std::exchange(current(), {buffer, strict})) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { current() = outer_; }

  static bool is_strict() { return current().is_strict; }

  // Null if there is no room.
  static void* take(size_t bytes) {
    Bytes& left = current().left;
    void* start = left.data();
    size_t room = left.size();
    if (start == nullptr || std::align(buffer_alignment, bytes, start, room) == nullptr) return nullptr;
    left = left.last(room - bytes);
    return start;
  }

 private:
  struct State {
    Bytes left;
    bool is_strict = false;
  };

  static State& current() {
    thread_local State state;
    return state;
  }

  State outer_;
};

}  // namespace ballast::gpu
