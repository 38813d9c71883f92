#pragma once

#include <string>
#include <vector>

#include "trainer/plan/gpus.h"

// What a rank asks of CUDA before it has a device. In a build without CUDA there are no GPUs.
namespace ballast {

// Sets the variables that NCCL reads, unless the user has. It must be called before the process has other threads.
void configure_gpu_libraries();

// Returns the visible GPUs in CUDA's order. It creates no context, and so can't tell their free memory. If there are
// none, it throws an InputError that says why.
std::vector<Gpu> visible_gpus();

// Creates this process's one context, on that visible GPU, and returns the memory that is then free.
int64_t open_gpu(int index);

// The versions of CUDA and NCCL.
std::string gpu_library_versions();

}  // namespace ballast
