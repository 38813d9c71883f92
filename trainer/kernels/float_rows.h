#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "trainer/kernels/aten.h"
#include "trainer/kernels/matrix.h"
#include "trainer/kernels/vector_math.h"

// Helpers for the CPU's kernels, which compute in fp32 whatever type their operands have, on several threads.
namespace ballast {

// Gives access to a host matrix's rows as floats, one row at a time. An fp32 matrix is used in place, and any other
// through a copy of the row. An empty matrix gives null pointers.
template <typename Byte>
class FloatRows {
 public:
  explicit FloatRows(MatrixView<Byte> matrix)
      : matrix_(matrix), copy_(matrix.type == NumberType::fp32 ? 0 : static_cast<size_t>(matrix.columns)) {}

  auto* read(int64_t row) {
    if (!copy_.empty()) vector::widen(matrix_.at(row), matrix_.type, copy_.data(), matrix_.columns);
    return blank(row);
  }

  // Room for a row that is about to be overwritten. The row's old values aren't loaded.
  auto* blank(int64_t row) {
    using Float = std::conditional_t<std::is_const_v<Byte>, const float, float>;
    if (matrix_.empty()) return static_cast<Float*>(nullptr);
    return copy_.empty() ? reinterpret_cast<Float*>(matrix_.at(row)) : copy_.data();
  }

  auto* to_write(int64_t row, Write write) { return write == Write::add ? read(row) : blank(row); }

  // Call it after writing to a row, to convert the copy back into the matrix.
  void store(int64_t row) {
    if (!copy_.empty()) vector::narrow(copy_.data(), matrix_.at(row), matrix_.type, matrix_.columns);
  }

 private:
  MatrixView<Byte> matrix_;
  std::vector<float> copy_;
};

inline void write_scaled(const float* x, float scale, float* y, Write write, int64_t count) {
  write == Write::add ? vector::add_scaled(x, scale, y, count) : vector::affine(x, scale, 0, y, count);
}

// Adds many rows to the one row of `totals`, by way of a partial sum, since one running sum in fp32 would lose digits
// over a long batch. The totals are complete only once this object has been destroyed.
class ColumnSums {
 public:
  ColumnSums(float* totals, int64_t columns) : totals_(totals), partial_(static_cast<size_t>(columns)) {}
  ColumnSums(const ColumnSums&) = delete;
  ColumnSums& operator=(const ColumnSums&) = delete;
  ~ColumnSums() { flush(); }

  // The partial sum to which the caller adds row number `row`. Rows must come in order.
  float* for_row(int64_t row) {
    if (std::exchange(stretch_, row / rows_each) != row / rows_each) flush();
    return partial_.data();
  }

 private:
  static constexpr int64_t rows_each = 256;

  void flush() {
    vector::add_scaled(partial_.data(), 1, totals_, std::ssize(partial_));
    std::ranges::fill(partial_, 0.0F);
  }

  float* totals_;
  std::vector<float> partial_;
  int64_t stretch_ = 0;
};

inline Matrix matrix_of(float* data, int64_t rows, int64_t columns) {
  return {std::as_writable_bytes(std::span(data, static_cast<size_t>(rows * columns))), NumberType::fp32, rows,
          columns};
}

// Less work than this isn't worth waking another thread for.
constexpr int64_t elements_per_task = 1 << 15;

inline void for_row_ranges(ConstMatrix matrix, const std::function<void(int64_t begin, int64_t end)>& work) {
  aten::parallel_for(matrix.rows, std::max<int64_t>(1, elements_per_task / std::max<int64_t>(1, matrix.columns)), work);
}

// Calls work(first, count) on pieces of [0, total) that stay in the cache, in parallel.
constexpr int64_t piece_elements = 4096;

template <typename Work>
void for_pieces(int64_t total, const Work& work) {
  const int64_t pieces = (total + piece_elements - 1) / piece_elements;
  aten::parallel_for(pieces, elements_per_task / piece_elements, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * piece_elements; first < end * piece_elements; first += piece_elements)
      work(first, std::min(piece_elements, total - first));
  });
}

}  // namespace ballast
