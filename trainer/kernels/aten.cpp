#include "trainer/kernels/aten.h"

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

namespace ballast::aten {
namespace {

at::Tensor tensor_of(Floats matrix) {
  auto* data = const_cast<float*>(matrix.data);  // from_blob has no read-only form
  return matrix.transposed ? at::from_blob(data, {matrix.columns, matrix.rows}, {1, matrix.stride}, at::kFloat)
                           : at::from_blob(data, {matrix.rows, matrix.columns}, {matrix.stride, 1}, at::kFloat);
}

}  // namespace

void set_thread_count(int threads) { at::set_num_threads(threads); }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  at::parallel_for(0, count, grain, work);
}

void gemm(Floats a, Floats b, float* c, int64_t c_stride, float scale, bool add) {
  const c10::InferenceMode without_autograd;
  const at::Tensor left = tensor_of(a);
  const at::Tensor right = tensor_of(b);
  tensor_of({c, left.size(0), right.size(1), c_stride}).addmm_(left, right, add ? 1 : 0, scale);
}

}  // namespace ballast::aten
