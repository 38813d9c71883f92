// The two ways to launch Ballast's own CUDA kernels. A kernel's body is a struct that holds the operands and has a call
// operator. A thread works on one pack at a time, which is a few neighbouring numbers of a row (see packs.cuh).
//
// `each` calls body(row, columns) for every pack of Body::pack columns, and the calls are independent.
//
// `by_teams` calls body(team) on every thread. A team is the threads, or lanes, that share a row and can add up their
// results.
//
// A block always has 256 threads: as many along a row as the row needs, and the others on the following rows. No body
// uses atomics, so the same operands always give the same bits.
#pragma once

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <string>

#include "trainer/cuda/kernels/packs.cuh"
#include "trainer/plan/limits.h"

namespace ballast::cuda {

constexpr int warp_lanes = 32;
constexpr int block_lanes = 256;
constexpr int64_t most_grid_rows = 65535;  // CUDA's limit

template <typename... Arguments>
void launch(cudaStream_t stream, dim3 grid, dim3 block, void (*kernel)(Arguments...), Arguments... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = stream;
  if (const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...); status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA can't start a kernel: ") + cudaGetErrorString(status) +
                             ". `ballast doctor` checks the GPU.");
}

inline dim3 block_with(int64_t wanted_along_a_row) {
  const auto lanes = std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(wanted_along_a_row, 1, block_lanes)));
  return {lanes, block_lanes / lanes};
}

template <typename Body>
__global__ void __launch_bounds__(block_lanes, 3) run_each(Extent extent, Body body) {
  const int64_t column = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * Body::pack;
  extent.for_pack<Body::pack>(column, [&](auto columns) {
#pragma unroll 1
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < extent.rows; row += gridDim.y * blockDim.y)
      body(row, columns);
  });
}

template <typename Body>
void each(cudaStream_t stream, Extent extent, Body body) {
  if (extent.rows == 0 || extent.columns == 0) return;
  const int64_t packs = divide_up(extent.columns, Body::pack);
  const dim3 block = block_with(packs);
  const dim3 grid(static_cast<unsigned>(divide_up(packs, block.x)),
                  static_cast<unsigned>(std::min(divide_up(extent.rows, block.y), most_grid_rows)));
  launch(stream, grid, block, run_each<Body>, extent, body);
}

// The threads along one row of a block. Unless a team is exactly one warp, all teams of a block must make the same
// calls of `sum` and `max`. So a team that has no row must make those calls too, though it has no columns.
struct Team {
  BALLAST_DEVICE static int size() { return static_cast<int>(blockDim.x); }
  BALLAST_DEVICE static int lane() { return static_cast<int>(threadIdx.x); }
  // This team's number, and how many teams the grid has.
  BALLAST_DEVICE static int64_t number() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }
  BALLAST_DEVICE static int64_t count() { return int64_t{gridDim.x} * blockDim.y; }

  // Calls work(columns) for each of this lane's packs of a row. It takes two packs at a time, to keep more loads in
  // flight.
  template <int pack, typename Work>
  BALLAST_DEVICE static void for_packs(const Extent& extent, int64_t row, const Work& work) {
    if (row >= extent.rows) return;
    const int64_t step = int64_t{size()} * pack;
    int64_t column = int64_t{lane()} * pack;
#pragma unroll 1
    for (; extent.aligned && column + step + pack <= extent.columns; column += 2 * step) {
      work(Whole<pack>{column});
      work(Whole<pack>{column + step});
    }
#pragma unroll 1
    for (; column < extent.columns; column += step) extent.for_pack<pack>(column, work);
  }

  template <typename T>
  BALLAST_DEVICE static T sum(T value) {
    return reduce(value, [](T a, T b) { return a + b; });
  }
  BALLAST_DEVICE static float max(float value) {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }

  // Combines the values of the team's lanes, and gives every lane the same bits. A team of one warp or less needs no
  // shared memory and no barrier.
  template <typename T, typename Combine>
  BALLAST_DEVICE static T reduce(T value, const Combine& combine) {
    for (int distance = (size() < warp_lanes ? size() : warp_lanes) / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
    if (size() <= warp_lanes) return value;

    __shared__ std::array<T, block_lanes / warp_lanes> of_warps;
    const int warps = size() / warp_lanes;
    const int first_warp = static_cast<int>(threadIdx.y) * warps;
    __syncthreads();  // the last reduction has been read
    if (lane() % warp_lanes == 0) of_warps[first_warp + lane() / warp_lanes] = value;
    __syncthreads();
    value = of_warps[first_warp];
    for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warps[first_warp + warp]);
    return value;
  }
};

template <typename Body>
__global__ void __launch_bounds__(block_lanes, 3) run_teams(Body body) {
  body(Team{});
}

// The shape of block in which each lane has two packs of a row of `columns`, or more if the row is long.
inline dim3 team_block(int64_t columns, int pack) { return block_with(divide_up(columns, 2 * pack)); }

// Starts at least `teams` teams, in whole blocks.
template <typename Body>
void by_teams(cudaStream_t stream, int64_t teams, dim3 block, Body body) {
  if (teams > 0) launch(stream, dim3(static_cast<unsigned>(divide_up(teams, block.y))), block, run_teams<Body>, body);
}

}  // namespace ballast::cuda
