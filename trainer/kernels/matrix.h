#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>

#include "io/weights/number_type.h"

namespace ballast {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

template <typename T, typename Byte>
std::span<T> as_span(std::span<Byte> bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

// std::span::subspan with signed arguments, which checks its bounds.
template <typename T>
std::span<T> slice(std::span<T> whole, int64_t first, int64_t count) {
  if (first < 0 || count < 0 || first + count > std::ssize(whole))
    throw std::logic_error("a view reaches outside its planned buffer");
  return whole.subspan(static_cast<size_t>(first), static_cast<size_t>(count));
}

// A row-major view of numbers, on the host or on a device. It owns nothing. An absent operand is an empty view.
template <typename Byte>
struct MatrixView {
  Byte* data = nullptr;
  NumberType type = NumberType::fp32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  // elements from one row to the next

  MatrixView() = default;
  MatrixView(std::span<Byte> buffer, NumberType number_type, int64_t row_count, int64_t column_count)
      : data(slice(buffer, 0, row_count * column_count * size_of(number_type)).data()),
        type(number_type),
        rows(row_count),
        columns(column_count),
        stride(column_count) {}
  // A whole buffer, as one row.
  MatrixView(std::span<Byte> buffer, NumberType number_type)
      : MatrixView(buffer, number_type, 1, std::ssize(buffer) / size_of(number_type)) {}
  template <typename Other>
  constexpr MatrixView(const MatrixView<Other>& other)
      : data(other.data), type(other.type), rows(other.rows), columns(other.columns), stride(other.stride) {}

  bool empty() const { return rows == 0 || columns == 0; }
  Byte* at(int64_t row, int64_t column = 0) const { return data + (row * stride + column) * size_of(type); }
  // The memory from the first element to the last, including any gaps between the rows.
  std::span<Byte> bytes() const { return empty() ? std::span<Byte>() : std::span<Byte>(data, at(rows - 1, columns)); }

  MatrixView part(int64_t row, int64_t row_count, int64_t column, int64_t column_count) const {
    if (empty()) return *this;
    if (row + row_count > rows || column + column_count > columns)
      throw std::logic_error("a view reaches outside its matrix");
    MatrixView view = *this;
    view.data = at(row, column);
    view.rows = row_count;
    view.columns = column_count;
    return view;
  }
  MatrixView row_range(int64_t first, int64_t count) const { return part(first, count, 0, columns); }
  MatrixView column_range(int64_t first, int64_t count) const { return part(0, rows, first, count); }
};

using Matrix = MatrixView<std::byte>;
using ConstMatrix = MatrixView<const std::byte>;
using Indices = std::span<const int32_t>;

}  // namespace ballast
