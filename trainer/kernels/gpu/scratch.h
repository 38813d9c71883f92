#pragma once

#include <memory>

#include "trainer/kernels/matrix.h"
#include "trainer/plan/limits.h"

namespace ballast::gpu {

// While one lives, this thread's operators allocate from its buffer, end to end. Nothing is freed, so nothing
// fragments; and all of them work on one stream, so the next can use the same memory.
class Scratch {
 public:
  explicit Scratch(Bytes buffer) { left() = buffer; }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { left() = {}; }

  // Null if there is no room.
  static void* take(size_t bytes) {
    void* start = left().data();
    size_t room = left().size();
    if (start == nullptr || std::align(buffer_alignment, bytes, start, room) == nullptr) return nullptr;
    left() = left().last(room - bytes);
    return start;
  }

 private:
  static Bytes& left() {
    thread_local Bytes bytes;
    return bytes;
  }
};

}  // namespace ballast::gpu
