#pragma once

#include <functional>
#include <vector>

#include "trainer/kernels/matrix.h"

namespace c10 {
class OperatorHandle;
struct IValue;
}  // namespace c10

// Imitations of LibTorch's four GPU operators for flash and memory-efficient attention, forward and backward. They work
// on the host's tensors, so that the code which calls the operators can run without a GPU. They refuse what the real
// ones refuse, and allocate as much memory.
namespace ballast::gpu {

// Makes LibTorch call the stand-ins for the host's tensors. They then allocate from gpu::Scratch.
void register_attention_stand_ins();

// Runs the stand-in for `op`. Replaces its arguments on the stack by its results, in memory from `allocate`.
void run_attention_stand_in(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack,
                            const std::function<void*(size_t bytes)>& allocate);

}  // namespace ballast::gpu
