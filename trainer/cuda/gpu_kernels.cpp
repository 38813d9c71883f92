// All of a GPU's kernels: Ballast's own, cuBLAS for the products, and LibTorch for attention.
#include <cublas_v2.h>

#include <algorithm>
#include <limits>

#include "io/error.h"
#include "io/weights/quantized.h"
#include "trainer/cuda/kernels/own_kernels.h"
#include "trainer/cuda/runtime.h"
#include "trainer/kernels/gpu/attention.h"

namespace ballast::cuda {
namespace {

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Failure("cuBLAS failed: {}. `ballast doctor` checks the GPU.", cublasGetStatusString(status));
}

cudaDataType_t data_type(NumberType type) {
  if (type == NumberType::fp32) return CUDA_R_32F;
  return type == NumberType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

int to_int(int64_t size) {
  if (size > std::numeric_limits<int>::max()) throw std::length_error("a matrix is too long for cuBLAS");
  return static_cast<int>(size);
}

// The kernels' own memory on the device, and cuBLAS.
struct Resources {
  explicit Resources(cudaStream_t stream) {
    const Levels values{nf4_levels, signed_levels(), unsigned_levels()};
    check(cudaMemcpyAsync(levels.get(), &values, sizeof values, cudaMemcpyHostToDevice, stream));
    check(cudaStreamSynchronize(stream));
    cublasHandle_t handle = nullptr;
    check_blas(cublasCreate(&handle));
    blas.reset(handle);
    check_blas(cublasSetStream(handle, stream));
    check_blas(cublasSetWorkspace(handle, blas_workspace.get(), blas_workspace_bytes));
    check_blas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }

  DeviceMemory levels = allocate(sizeof(Levels));
  DeviceMemory scratch = allocate(kernel_scratch_bytes);
  DeviceMemory blas_workspace = allocate(blas_workspace_bytes);
  Owned<cublasHandle_t, cublasDestroy> blas;
};

// The three matrices of a product, which can be cut along any of its three sides.
struct Operands : Factors {
  enum Side { rows, columns, depth };
  using Sizes = std::array<int64_t, 3>;

  Sizes sizes() const { return {c.rows, c.columns, how.transpose_a ? a.rows : a.columns}; }

  // A side needs rounding up only if it runs along the rows of some matrix.
  Sizes aligned_sizes() const {
    Sizes all = sizes();
    for (const Side side : {how.transpose_a ? rows : depth, how.transpose_b ? depth : columns, columns})
      all[side] = round_up(all[side], product_alignment);
    return all;
  }

  // The rows and columns of a, b and c, for sides of these sizes.
  std::array<std::pair<int64_t, int64_t>, 3> shapes(const Sizes& of) const {
    const auto shape = [&](Side first, Side second, bool transposed) {
      return transposed ? std::pair(of[second], of[first]) : std::pair(of[first], of[second]);
    };
    return {shape(rows, depth, how.transpose_a), shape(depth, columns, how.transpose_b), shape(rows, columns, false)};
  }

  Operands part(Side side, int64_t first, int64_t count) const {
    Sizes firsts{};
    Sizes counts = sizes();
    firsts[side] = first;
    counts[side] = count;
    const auto cut = [starts = shapes(firsts), extents = shapes(counts)](auto matrix, size_t index) {
      return matrix.part(starts[index].first, extents[index].first, starts[index].second, extents[index].second);
    };
    Operands it{{cut(a, 0), cut(b, 1), cut(c, 2)}, how};
    if (side == depth && first > 0) it.how.write = Write::add;
    return it;
  }

  Product how;
};

bool has_aligned_rows(ConstMatrix matrix) {
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.stride % product_alignment == 0;
}

bool is_aligned(const Operands& it) {
  return !it.a.empty() && !it.c.empty() && it.sizes() == it.aligned_sizes() && has_aligned_rows(it.a) &&
         has_aligned_rows(it.b) && has_aligned_rows(it.c);
}

cublasOperation_t turn(bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

class GpuKernels final : public OwnKernels {
 public:
  GpuKernels(const DeviceSetup& setup, cudaStream_t stream, Resources resources)
      : OwnKernels(stream, static_cast<const Levels*>(resources.levels.get()),
                   {static_cast<std::byte*>(resources.scratch.get()), kernel_scratch_bytes}),
        resources_(std::move(resources)),
        attention_{setup.hardware.processor->capability, setup.deterministic, setup.gpu, setup.cudnn_tokens},
        tf32_(setup.tf32 && attention_.capability >= 80) {}

  void matmul(ConstMatrix a, ConstMatrix b, Matrix c, Product product) override {
    const auto part = [&](int64_t index) { return Operands{Factors{a, b, c}.part(product, index), product}; };
    if (product.parts > 1 && is_aligned(part(0)) && is_aligned(part(1))) {
      multiply_together(part(0), part(1));
      return;
    }
    for (int64_t index = 0; index < product.parts; ++index) {
      const Operands operands = part(index);
      if (operands.sizes()[Operands::depth] == 0) {
        if (product.write == Write::replace) pad({}, operands.c);
      } else if (!c.empty()) {
        a.type == NumberType::fp32 && !tf32_ ? multiply_in_one_call(operands) : multiply_on_tensor_cores(operands);
      }
    }
  }

  void attention(ConstMatrix q, ConstMatrix k, ConstMatrix v, Matrix y, Matrix log_sums, Bytes workspace,
                 const AttentionSpec& spec) override {
    attention_.forward(q, k, v, y, log_sums, workspace, spec);
  }
  void attention_backward(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix y, ConstMatrix log_sums,
                          ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Bytes workspace,
                          const AttentionSpec& spec) override {
    attention_.backward(q, k, v, y, log_sums, dy, dq, dk, dv, workspace, spec);
  }

 private:
  // cuBLAS has fast kernels only for matrices whose rows start and end at multiples of 16 bytes. Small matrices, such
  // as those of an adapter of rank 4, are padded with zeros. A large one, such as the head of a vocabulary of 32,001,
  // is cut into an aligned part and a remainder that is small enough to pad.
  void multiply_on_tensor_cores(const Operands& given) {
    if (multiply_padded(given)) return;
    const Operands::Sizes sizes = given.sizes();
    const bool can_cut = has_aligned_rows(given.a) && has_aligned_rows(given.b) && has_aligned_rows(given.c);
    for (const Operands::Side side : {Operands::rows, Operands::columns, Operands::depth}) {
      const int64_t most = sizes[side] / product_alignment * product_alignment;
      const bool rounds_twice = side == Operands::depth && given.c.type != NumberType::fp32;
      if (!can_cut || sizes[side] == given.aligned_sizes()[side] || most == 0 || rounds_twice) continue;
      multiply_on_tensor_cores(given.part(side, 0, most));
      multiply_on_tensor_cores(given.part(side, most, sizes[side] - most));
      return;
    }
    multiply_in_one_call(given);
  }

  // Does nothing, and returns false, if the copies don't fit in the scratch memory. Aligned matrices need no copy.
  bool multiply_padded(const Operands& given) {
    const std::array<ConstMatrix, 3> matrices{given.a, given.b, given.c};
    const auto shapes = given.shapes(given.aligned_sizes());
    std::array<Matrix, 3> copies;
    Bytes left = scratch();
    for (size_t index = 0; index < matrices.size(); ++index) {
      const ConstMatrix& matrix = matrices[index];
      const auto [rows, columns] = shapes[index];
      if (has_aligned_rows(matrix) && matrix.rows == rows && matrix.columns == columns) continue;
      const int64_t bytes = round_up(rows * columns * size_of(matrix.type), buffer_alignment);
      if (bytes > std::ssize(left)) return false;
      copies[index] = Matrix(left, matrix.type, rows, columns);
      left = left.subspan(static_cast<size_t>(bytes));
    }
    const auto& [a, b, c] = copies;
    if (!a.empty()) pad(given.a, a);
    if (!b.empty()) pad(given.b, b);
    if (!c.empty() && given.how.write == Write::add) pad(given.c, c);
    multiply_in_one_call(
        {{a.empty() ? given.a : ConstMatrix(a), b.empty() ? given.b : ConstMatrix(b), c.empty() ? given.c : c},
         given.how});
    if (!c.empty()) convert(c.part(0, given.c.rows, 0, given.c.columns), given.c);
    return true;
  }

  // A row-major matrix is its own transpose in cuBLAS's column-major order, so the operands change places.
  void multiply_in_one_call(const Operands& it) const {
    const auto [rows, columns, depth] = it.sizes();
    const float kept = it.how.write == Write::add ? 1 : 0;

    check_blas(cublasGemmEx(resources_.blas.get(), turn(it.how.transpose_b), turn(it.how.transpose_a), to_int(columns),
                            to_int(rows), to_int(depth), &it.how.scale, it.b.data, data_type(it.b.type),
                            to_int(it.b.stride), it.a.data, data_type(it.a.type), to_int(it.a.stride), &kept, it.c.data,
                            data_type(it.c.type), to_int(it.c.stride), arithmetic_of(it), CUBLAS_GEMM_DEFAULT));
  }

  // All the parts of a product in one launch. The first two show how far apart they lie.
  void multiply_together(const Operands& it, const Operands& next) const {
    const auto step = [](ConstMatrix from, ConstMatrix to) { return (to.data - from.data) / size_of(from.type); };
    const auto [rows, columns, depth] = it.sizes();
    const float kept = it.how.write == Write::add ? 1 : 0;
    check_blas(cublasGemmStridedBatchedEx(resources_.blas.get(), turn(it.how.transpose_b), turn(it.how.transpose_a),
                                          to_int(columns), to_int(rows), to_int(depth), &it.how.scale, it.b.data,
                                          data_type(it.b.type), to_int(it.b.stride), step(it.b, next.b), it.a.data,
                                          data_type(it.a.type), to_int(it.a.stride), step(it.a, next.a), &kept,
                                          it.c.data, data_type(it.c.type), to_int(it.c.stride), step(it.c, next.c),
                                          to_int(it.how.parts), arithmetic_of(it), CUBLAS_GEMM_DEFAULT));
  }

  cublasComputeType_t arithmetic_of(const Operands& it) const {
    return tf32_ && it.a.type == NumberType::fp32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  }

  Resources resources_;
  gpu::PackedAttention attention_;
  bool tf32_;
};

}  // namespace

std::unique_ptr<Kernels> make_kernels(const DeviceSetup& setup, cudaStream_t stream) {
  return std::make_unique<GpuKernels>(setup, stream, Resources(stream));
}

}  // namespace ballast::cuda
