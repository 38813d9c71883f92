// The CPU's matrix product. LibTorch's own reaches under half of an AMD core's AVX-512 rate, and is slower still in
// half precision. Here a block of B is packed into fp32 panels that stay in the second-level cache, and each strip of A
// meets each panel in a tile of sums that stays in registers.
#include "trainer/kernels/gemm.h"

#include <array>

#include "trainer/kernels/float_rows.h"
#include "trainer/kernels/vector_targets.h"
#include "trainer/plan/limits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "trainer/kernels/gemm.cpp"
#include <hwy/foreach_target.h>  // before highway.h
//
#include <hwy/aligned_allocator.h>
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ballast::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> floats;
using Vector = hn::Vec<decltype(floats)>;
constexpr int64_t lanes = hn::MaxLanes(floats);

// A tile takes three quarters of the vector registers.
constexpr int64_t strip_rows = 6;
constexpr int64_t panel_vectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
constexpr int64_t panel_columns = panel_vectors * lanes;

constexpr int64_t band_rows = 8 * strip_rows;  // of A, copied at once unless it can be read in place
constexpr int64_t block_rows = 21 * band_rows;
constexpr int64_t block_columns = 256;
constexpr int64_t block_depth = 384;

struct Scratch {
  std::array<float, block_depth * block_columns> panels;
  std::array<float, band_rows * block_depth> band;
  std::array<float, block_rows * block_columns> sums;  // for a C of halves
};

Scratch& scratch() {
  thread_local const auto memory = hwy::AllocateAligned<Scratch>(1);
  if (!memory) throw std::bad_alloc();
  return memory[0];
}

HWY_INLINE const float* row_of(ConstMatrix matrix, int64_t row) {
  return reinterpret_cast<const float*>(matrix.data) + row * matrix.stride;
}

// A part of `matrix`, or of its transpose.
ConstMatrix part_of(ConstMatrix matrix, bool transposed, int64_t i, int64_t i_count, int64_t j, int64_t j_count) {
  return transposed ? matrix.part(j, j_count, i, i_count) : matrix.part(i, i_count, j, j_count);
}

HWY_INLINE Vector load(const float* from, int64_t count) {
  return count >= lanes ? hn::LoadU(floats, from) : hn::LoadN(floats, from, static_cast<size_t>(count));
}

HWY_INLINE void store(Vector values, float* to, int64_t count) {
  count >= lanes ? hn::StoreU(values, floats, to) : hn::StoreN(values, floats, to, static_cast<size_t>(count));
}

// A part of a matrix has short rows far apart, which the processor doesn't fetch ahead by itself.
HWY_INLINE Vector load_and_fetch(const float* from, int64_t count, int64_t ahead) {
  __builtin_prefetch(from + ahead, 0, 2);
  return load(from, count);
}

// A dense fp32 copy.
Matrix widened(ConstMatrix from, float* memory) {
  for (int64_t row = 0; row < from.rows; ++row) {
    float* to = memory + row * from.columns;
    if (from.type != NumberType::fp32) {
      vector::widen(from.at(row), from.type, to, from.columns);
      continue;
    }
    for (int64_t column = 0; column < from.columns; column += lanes) {
      const int64_t left = from.columns - column;
      store(load_and_fetch(row_of(from, row) + column, left, 16 * from.stride), to + column, left);
    }
  }
  return matrix_of(memory, from.rows, from.columns);
}

// Panel p holds `block_depth` rows of `panel_columns` numbers. What lies beyond B's edge is never stored in C.
float* place_in_panels(int64_t row, int64_t column, Scratch& memory) {
  return &memory.panels[(column / panel_columns * block_depth + row) * panel_columns + column % panel_columns];
}

void pack(ConstMatrix b, Scratch& memory) {
  for (int64_t row = 0; row < b.rows; ++row) {
    const float* from =
        row_of(b.type == NumberType::fp32 ? b.row_range(row, 1)
                                          : ConstMatrix(widened(b.row_range(row, 1), memory.band.data())),
               0);
    for (int64_t column = 0; column < b.columns; column += lanes)
      hn::Store(load_and_fetch(from + column, b.columns - column, 4 * b.stride), floats,
                place_in_panels(row, column, memory));
  }
}

// Interleaving the first half of the rows with the second, log2(lanes) times, transposes a square.
HWY_INLINE void transpose(std::array<Vector, lanes>& square) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t done = 1; done < lanes; done *= 2) {
    const std::array<Vector, lanes> before = square;
#pragma GCC unroll 8
    for (int64_t i = 0; i < lanes / 2; ++i) {
      square[2 * i] = hn::InterleaveWholeLower(floats, before[i], before[i + lanes / 2]);
      square[2 * i + 1] = hn::InterleaveWholeUpper(floats, before[i], before[i + lanes / 2]);
    }
  }
#endif
}

void pack_transposed(ConstMatrix b, Scratch& memory) {
  for (int64_t row = 0; row < b.rows; row += lanes) {
    ConstMatrix rows = b.row_range(row, std::min(lanes, b.rows - row));
    if (b.type != NumberType::fp32) rows = widened(rows, memory.band.data());
    for (int64_t column = 0; column < b.columns; column += lanes) {
      std::array<Vector, lanes> square;
#pragma GCC unroll 16
      for (int64_t i = 0; i < lanes; ++i)
        square[i] =
            load_and_fetch(row_of(rows, std::min(i, rows.rows - 1)) + column, b.columns - column, lanes * rows.stride);
      transpose(square);
      float* to = place_in_panels(column, row, memory);
#pragma GCC unroll 16
      for (int64_t i = 0; i < lanes; ++i) hn::Store(square[i], floats, to + i * panel_columns);
    }
  }
}

struct Strip {
  std::array<const float*, strip_rows> rows;  // beyond A's edge, its last row again
  int64_t step;                               // from one element of a row to the next
  int64_t depth;
};

struct Tile {
  float* data;
  int64_t stride;
  int64_t rows;
  int64_t columns;
  float scale;
  bool add;
};

template <size_t size>
HWY_INLINE void write(const std::array<Vector, size>& sums, Tile c) {
  constexpr int64_t vectors = size / strip_rows;
#pragma GCC unroll 24
  for (int64_t i = 0; i < strip_rows * vectors; ++i) {
    if (i / vectors >= c.rows) return;
    float* to = c.data + i / vectors * c.stride + i % vectors * lanes;
    const int64_t count = c.columns - i % vectors * lanes;
    store(hn::MulAdd(sums[i], hn::Set(floats, c.scale), c.add ? load(to, count) : hn::Zero(floats)), to, count);
  }
}

// If it is inlined, the compiler keeps a sum in memory, which halves the speed of AVX2.
template <int64_t vectors>
HWY_NOINLINE void multiply_tile(const Strip& a, const float* panel, const Tile& c) {
  if constexpr (vectors > 1) {
    if (c.columns <= (vectors - 1) * lanes) return multiply_tile<vectors - 1>(a, panel, c);
  }
  std::array<Vector, strip_rows * vectors> sums;
#pragma GCC unroll 24
  for (int64_t i = 0; i < strip_rows * vectors; ++i) {
    sums[i] = hn::Zero(floats);
    hwy::Prefetch(c.data + std::min(i / vectors, c.rows - 1) * c.stride + i % vectors * lanes);
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < a.depth; ++k) {
#pragma GCC unroll 24
    for (int64_t i = 0; i < strip_rows * vectors; ++i)
      sums[i] = hn::MulAdd(hn::Set(floats, a.rows[i / vectors][k * a.step]),
                           hn::Load(floats, panel + k * panel_columns + i % vectors * lanes), sums[i]);
  }
  if (c.rows >= strip_rows && c.columns >= vectors * lanes) {
    write(sums, {c.data, c.stride, strip_rows, vectors * lanes, c.scale, c.add});  // so the edge checks fold away
  } else {
    write(sums, c);
  }
}

// Multiplies a band of A by the packed panels. Both matrices are fp32.
void multiply_band(ConstMatrix a, Matrix c, Product product, Scratch& memory) {
  const int64_t row_step = product.transpose_a ? 1 : a.stride;
  Strip strip{{}, product.transpose_a ? a.stride : 1, product.transpose_a ? a.rows : a.columns};
  for (int64_t row = 0; row < c.rows; row += strip_rows) {
    for (int64_t i = 0; i < strip_rows; ++i) strip.rows[i] = row_of(a, 0) + std::min(row + i, c.rows - 1) * row_step;
    for (int64_t column = 0; column < c.columns; column += panel_columns)
      multiply_tile<panel_vectors>(strip, place_in_panels(0, column, memory),
                                   {reinterpret_cast<float*>(c.at(row, column)), c.stride, c.rows - row,
                                    c.columns - column, product.scale, product.write == Write::add});
  }
}

// C is fp32 and no larger than a block.
void multiply_block(ConstMatrix a, ConstMatrix b, Matrix c, Product product, Scratch& memory) {
  const int64_t depth = product.transpose_a ? a.rows : a.columns;
  const int64_t step = divide_up(depth, divide_up(depth, block_depth));
  for (int64_t k = 0; k < depth; k += step) {
    const int64_t span = std::min(step, depth - k);
    (product.transpose_b ? pack_transposed : pack)(part_of(b, product.transpose_b, k, span, 0, c.columns), memory);
    for (int64_t row = 0; row < c.rows; row += band_rows) {
      const int64_t rows = std::min(band_rows, c.rows - row);
      ConstMatrix band = part_of(a, product.transpose_a, row, rows, k, span);
      if (product.transpose_a || a.type != NumberType::fp32) band = widened(band, memory.band.data());
      multiply_band(band, c.row_range(row, rows), product, memory);
    }
    product.write = Write::add;
  }
}

// One thread's part, of no more rows than a block has.
void multiply_part(ConstMatrix a, ConstMatrix b, Matrix c, Product product) {
  Scratch& memory = scratch();
  const int64_t depth = product.transpose_a ? a.rows : a.columns;
  const int64_t step = round_up(divide_up(c.columns, divide_up(c.columns, block_columns)), panel_columns);
  for (int64_t column = 0; column < c.columns; column += step) {
    const Matrix target = c.column_range(column, std::min(step, c.columns - column));
    Matrix sums = target;
    if (c.type != NumberType::fp32)
      sums = product.write == Write::add ? widened(target, memory.sums.data())
                                         : matrix_of(memory.sums.data(), target.rows, target.columns);
    multiply_block(a, part_of(b, product.transpose_b, 0, depth, column, target.columns), sums, product, memory);
    for (int64_t row = 0; c.type != NumberType::fp32 && row < c.rows; ++row)
      vector::narrow(row_of(sums, row), target.at(row), c.type, target.columns);
  }
}

// Threads take runs of panels. Rows are shared out too only if panels are few, as each share packs B anew.
void multiply(ConstMatrix a, ConstMatrix b, Matrix c, Product product) {
  constexpr int64_t products_per_task = 1 << 20;
  const int64_t depth = product.transpose_a ? a.rows : a.columns;
  const int64_t panels = divide_up(c.columns, panel_columns);
  const int64_t tasks = std::max<int64_t>(1, 8 * (aten::free_threads() - 1));
  const int64_t shares = std::max(divide_up(c.rows, block_rows), divide_up(tasks, panels));
  const int64_t share_rows = round_up(divide_up(c.rows, shares), band_rows);
  const int64_t grain = divide_up(products_per_task, share_rows * panel_columns * depth);
  aten::parallel_for(divide_up(c.rows, share_rows) * panels, grain, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t count = std::min(end - begin, panels - begin % panels);
      const int64_t row = begin / panels * share_rows;
      const int64_t rows = std::min(share_rows, c.rows - row);
      const int64_t column = begin % panels * panel_columns;
      const int64_t columns = std::min(count * panel_columns, c.columns - column);
      multiply_part(part_of(a, product.transpose_a, row, rows, 0, depth),
                    part_of(b, product.transpose_b, 0, depth, column, columns), c.part(row, rows, column, columns),
                    product);
      begin += count;
    }
  });
}

}  // namespace
}  // namespace ballast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ballast {

void gemm(ConstMatrix a, ConstMatrix b, Matrix c, Product product) {
  if (c.empty()) return;
  const auto [rows, depth] = product.transpose_a ? std::pair(a.columns, a.rows) : std::pair(a.rows, a.columns);
  const auto [b_depth, columns] = product.transpose_b ? std::pair(b.columns, b.rows) : std::pair(b.rows, b.columns);
  if (rows != c.rows || columns != c.columns || depth != b_depth)
    throw std::logic_error("the shapes of a matrix product disagree");
  if (depth > 0) {
    HWY_EXPORT_T(table, multiply);
    HWY_DYNAMIC_DISPATCH_T(table)(a, b, c, product);
  } else if (product.write == Write::replace) {
    for (int64_t row = 0; row < rows; ++row) std::ranges::fill(c.row_range(row, 1).bytes(), std::byte{0});
  }
}

}  // namespace ballast
#endif
