#pragma once

#include <c10/util/accumulate.h>

#include "trainer/kernels/gpu/scratch.h"
#include "trainer/kernels/tensors.h"

namespace ballast::gpu {

// Its contents are undefined.
inline at::Tensor scratch_tensor(at::IntArrayRef shape, at::ScalarType type, at::Device device = at::kCPU) {
  void* memory = Scratch::take(static_cast<size_t>(c10::multiply_integers(shape)) * c10::elementSize(type));
  if (memory == nullptr) throw std::logic_error("attention needs more than its planned scratch memory");
  return at::for_blob(memory, shape).options(at::device(device).dtype(type)).target_device(device).make_tensor();
}

}  // namespace ballast::gpu
