// Launches the kernels' bodies, and cuBLAS.
#include <cublas_v2.h>

#include <string>

#include "trainer/cuda/runtime.h"
#include "trainer/kernels/gpu/gpu_kernels.h"

namespace ballast::cuda {
namespace {

constexpr int warp_lanes = 32;
constexpr int block_lanes = 256;
constexpr int columns_per_lane = 4;
constexpr int64_t most_blocks = 65535;

// A block of threads. The bodies are compiled for the host too, where this is never called.
struct Team {
  BALLAST_BODY static int size() { return block_lanes; }

  BALLAST_BODY static int lane() {
#ifdef __CUDA_ARCH__
    return static_cast<int>(threadIdx.x);
#else
    return 0;
#endif
  }

  template <typename T>
  BALLAST_BODY static T sum(T value) {
    return reduce<false>(value);
  }
  BALLAST_BODY static float max(float value) { return reduce<true>(value); }

  // Every lane gets the same bits.
  template <bool largest, typename T>
  BALLAST_BODY static T reduce(T value) {
#ifdef __CUDA_ARCH__
    const auto combine = [](T a, T b) { return largest ? fmax(a, b) : a + b; };
    __shared__ T of_warps[block_lanes / warp_lanes];
    for (int distance = warp_lanes / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
    __syncthreads();  // the last reduction has been read
    if (lane() % warp_lanes == 0) of_warps[lane() / warp_lanes] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < block_lanes / warp_lanes; ++warp) value = combine(value, of_warps[warp]);
#endif
    return value;
  }
};

template <typename Body>
__global__ void __launch_bounds__(block_lanes) run_each(int64_t rows, int64_t columns, Body body) {
  const int64_t lanes = int64_t{gridDim.x} * block_lanes;
  for (int64_t row = blockIdx.y; row < rows; row += gridDim.y)
    for (int64_t column = int64_t{blockIdx.x} * block_lanes + threadIdx.x; column < columns; column += lanes)
      body(row, column);
}

template <typename Body>
__global__ void __launch_bounds__(block_lanes) run_teams(int64_t count, Body body) {
  for (int64_t index = blockIdx.x; index < count; index += gridDim.x) body(Team{}, index);
}

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLAS failed: ") + cublasGetStatusString(status) +
                             ". `ballast doctor` checks the GPU.");
}

cudaDataType_t data_type(NumberType type) {
  if (type == NumberType::fp32) return CUDA_R_32F;
  return type == NumberType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

// The kernels' own memory on the device, and cuBLAS.
struct Resources {
  explicit Resources(cudaStream_t stream) {
    const gpu::Levels values = gpu::Resident::levels();
    check(cudaMemcpyAsync(levels.get(), &values, sizeof values, cudaMemcpyHostToDevice, stream));
    check(cudaStreamSynchronize(stream));
    cublasHandle_t handle = nullptr;
    check_blas(cublasCreate(&handle));
    blas.reset(handle);
    check_blas(cublasSetStream(handle, stream));
    check_blas(cublasSetWorkspace(handle, blas_workspace.get(), blas_workspace_bytes));
    check_blas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }

  DeviceMemory levels = allocate(sizeof(gpu::Levels));
  DeviceMemory partial_sums = allocate(partial_sum_bytes);
  DeviceMemory blas_workspace = allocate(blas_workspace_bytes);
  Owned<cublasHandle_t, cublasDestroy> blas;
};

struct Launcher {
  static unsigned blocks(int64_t wanted) { return static_cast<unsigned>(std::min(wanted, most_blocks)); }

  template <typename Body>
  void each(int64_t rows, int64_t columns, const Body& body) const {
    // Few rows need a lane for every column to fill the GPU.
    const int64_t per_block = rows * columns < (1 << 20) ? block_lanes : block_lanes * columns_per_lane;
    run_each<<<dim3(blocks(divide_up(columns, per_block)), blocks(rows)), block_lanes, 0, stream>>>(rows, columns,
                                                                                                    body);
    check(cudaGetLastError());
  }

  template <typename Body>
  void teams(int64_t count, const Body& body) const {
    run_teams<<<blocks(count), block_lanes, 0, stream>>>(count, body);
    check(cudaGetLastError());
  }

  void multiply(const gpu::BlasProduct& it) const {
    const auto turn = [](bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const bool rounded = tf32 && it.a.type == NumberType::fp32;
    check_blas(cublasGemmEx(resources->blas.get(), turn(it.a.transposed), turn(it.b.transposed), it.m, it.n, it.k,
                            &it.alpha, it.a.data, data_type(it.a.type), it.a.leading, it.b.data, data_type(it.b.type),
                            it.b.leading, &it.beta, it.c, data_type(it.c_type), it.c_leading,
                            rounded ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

  cudaStream_t stream;
  bool tf32;
  std::shared_ptr<const Resources> resources;
};

}  // namespace

std::unique_ptr<Kernels> make_kernels(const DeviceSetup& setup, cudaStream_t stream) {
  const int capability = setup.hardware.processor->capability;
  const auto resources = std::make_shared<const Resources>(stream);
  const gpu::Resident resident{static_cast<const gpu::Levels*>(resources->levels.get()),
                               {static_cast<std::byte*>(resources->partial_sums.get()), partial_sum_bytes}};
  return std::make_unique<gpu::GpuKernels<Launcher>>(Launcher{stream, setup.tf32 && capability >= 80, resources},
                                                     resident,
                                                     gpu::PackedAttention{capability, setup.deterministic, setup.gpu});
}

}  // namespace ballast::cuda
