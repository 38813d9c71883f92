// CUDA kernels that sum each of a matrix's columns, or the whole matrix, by way of partial sums in scratch memory. A
// `Terms` gives the numbers to add up. It is any type with a `load` like that of Rows, in packs.cuh.
#pragma once

#include "trainer/cuda/kernels/launch.cuh"

namespace ballast::cuda {

template <typename Terms>
struct Squares {
  Terms terms;

  template <typename Columns>
  BALLAST_DEVICE Pack<Columns::size> load(int64_t row, Columns columns) const {
    const auto values = terms.load(row, columns);
    return pack_of(columns, [&](int i) { return values[i] * values[i]; });
  }
};

// A kernel's body. Each row of `sums` gets the sum of `rows_each` consecutive rows of the terms.
template <typename Terms>
struct SumColumns {
  static constexpr int pack = half_pack;
  Terms terms;
  int64_t rows, rows_each;
  Rows<float> sums;
  bool adds;

  template <typename Columns>
  BALLAST_DEVICE void operator()(int64_t part, Columns columns) const {
    auto sum = adds ? sums.load(part, columns) : Pack<Columns::size>{};
    const int64_t end = (part + 1) * rows_each < rows ? (part + 1) * rows_each : rows;
#pragma unroll 4
    for (int64_t row = part * rows_each; row < end; ++row) {
      const auto values = terms.load(row, columns);
      repeat<Columns::size>([&](int i) { sum[i] += values[i]; });
    }
    sums.store(part, columns, sum);
  }
};

// An fp32 matrix with aligned rows in the scratch memory. It has `wanted` rows, or as many as fit.
inline Matrix partial_rows(Bytes scratch, int64_t wanted, int64_t columns) {
  const int64_t stride = round_up(columns, half_pack);
  const int64_t room = std::ssize(as_span<float>(scratch)) / stride;
  return Matrix(scratch, NumberType::fp32, std::min(wanted, room), stride).column_range(0, columns);
}

// Adds each column's sum to `sums`, which is one fp32 row. It works in rounds that each leave a sixteenth of the rows,
// so that even a narrow matrix keeps the GPU busy.
template <typename Terms>
void add_column_sums(cudaStream_t stream, Terms terms, Extent extent, Matrix sums, Bytes scratch) {
  if (sums.empty() || extent.rows == 0) return;
  Matrix parts = partial_rows(scratch.first(scratch.size() / 2), extent.rows / 16, extent.columns);
  if (parts.rows < 2) {
    each(stream, {1, extent.columns, extent.aligned && is_aligned(sums)},
         SumColumns<Terms>{terms, extent.rows, extent.rows, Rows<float>::of(sums), true});
    return;
  }
  const int64_t rows_each = divide_up(extent.rows, parts.rows);
  parts.rows = divide_up(extent.rows, rows_each);
  each(stream, {parts.rows, extent.columns, extent.aligned},
       SumColumns<Terms>{terms, extent.rows, rows_each, Rows<float>::of(parts), false});
  add_column_sums(stream, Rows<float>::of(parts), Extent::of(parts), sums,
                  scratch.subspan(parts.rows * parts.stride * sizeof(float)));
}

// A kernel's body. The rows are cut into pieces, which are dealt to the teams of threads in turn, and each team writes
// one sum. A thread adds its few numbers of a piece in fp32, and then adds those sums in fp64.
template <typename Terms, int pack>
struct SumPieces {
  static constexpr int packs_each = 4;
  static constexpr int64_t piece = int64_t{packs_each} * block_lanes * pack;
  Terms terms;
  Extent extent;
  double* sums;

  BALLAST_DEVICE void operator()(Team /*team*/) const {
    const int64_t pieces = (extent.columns + piece - 1) / piece;
    double sum = 0;
    for (int64_t turn = Team::number(); turn < extent.rows * pieces; turn += Team::count()) {
      const int64_t row = turn / pieces;
      const int64_t start = (turn - row * pieces) * piece;
      float own = 0;
      const auto add = [&](auto columns) {
        const auto values = terms.load(row, columns);
        own += sum_over(columns, [&](int i) { return values[i]; });
      };
      const auto column = [&](int index) { return start + (index * block_lanes + Team::lane()) * pack; };
      if (extent.aligned && start + piece <= extent.columns) {
        repeat<packs_each>([&](int index) { add(Whole<pack>{column(index)}); });
      } else {
#pragma unroll 1
        for (int index = 0; index < packs_each; ++index) extent.for_pack<pack>(column(index), add);
      }
      sum += own;
    }
    sum = Team::sum(sum);
    if (Team::lane() == 0) sums[Team::number()] = sum;
  }
};

// Adds `parts.size() / totals.size()` parts to each total. The parts of one total lie end to end.
void add_to_totals(cudaStream_t stream, std::span<const double> parts, std::span<double> totals);

// Adds the sum of all the terms to total[0].
template <int pack, typename Terms>
void add_sum(cudaStream_t stream, Terms terms, Extent extent, std::span<double> total, Bytes scratch) {
  using Body = SumPieces<Terms, pack>;
  constexpr int64_t most_teams = 2048;  // which fill the largest GPU twice
  const auto parts =
      slice(as_span<double>(scratch), 0, std::min(most_teams, extent.rows * divide_up(extent.columns, Body::piece)));
  by_teams(stream, std::ssize(parts), dim3(block_lanes), Body{terms, extent, parts.data()});
  add_to_totals(stream, parts, total.first(1));
}

}  // namespace ballast::cuda
