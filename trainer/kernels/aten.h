#pragma once

#include <cstdint>
#include <functional>

// LibTorch's thread pool, for the CPU's kernels, behind a header that is quick to compile.
namespace ballast::aten {

void set_thread_count(int threads);

// How many threads a call of parallel_for from here could use.
int64_t free_threads();

// Calls `work` on ranges that cover [0, count), each of at least `grain`, on LibTorch's threads. Nested calls are
// serial.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t begin, int64_t end)>& work);

}  // namespace ballast::aten
