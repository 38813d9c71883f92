#pragma once

#include <cstdint>
#include <functional>

// What the CPU kernels take from LibTorch, behind a header that is quick to compile.
namespace ballast::aten {

void set_thread_count(int threads);

// Calls `work` on ranges that cover [0, count), each of at least `grain`, on LibTorch's threads. Nested calls are
// serial.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t begin, int64_t end)>& work);

struct Floats {
  const float* data;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  bool transposed = false;

  Floats transpose() const { return {data, rows, columns, stride, !transposed}; }
};

// c = scale * a b, plus c if `add`.
void gemm(Floats a, Floats b, float* c, int64_t c_stride, float scale, bool add);

}  // namespace ballast::aten
