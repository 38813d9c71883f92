#pragma once

#include <c10/util/accumulate.h>

#include "trainer/kernels/gpu/scratch.h"
#include "trainer/kernels/tensors.h"

namespace ballast::gpu {

inline size_t bytes_of(at::IntArrayRef shape, at::ScalarType type) {
  return static_cast<size_t>(c10::multiply_integers(shape)) * c10::elementSize(type);
}

inline void* take_scratch(size_t bytes) {
  void* memory = Scratch::take(bytes);
  if (memory == nullptr) throw std::logic_error("attention needs more than its planned scratch memory");
  return memory;
}

// A tensor in the buffer of this thread's current Scratch. Its contents are undefined.
inline at::Tensor scratch_tensor(at::IntArrayRef shape, at::ScalarType type, at::Device device) {
  return at::for_blob(take_scratch(bytes_of(shape, type)), shape)
      .options(at::device(device).dtype(type))
      .target_device(device)
      .make_tensor();
}

}  // namespace ballast::gpu
