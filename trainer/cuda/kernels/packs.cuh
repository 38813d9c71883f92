// How the GPU's kernels reach memory. A thread works on a pack: a few neighbouring numbers of one row, which it holds
// as floats in registers. A whole pack at an aligned address moves in 16-byte accesses, without which a kernel can't
// fill the memory's bandwidth. The end of an odd row, and every pack of an unaligned matrix, moves number by number.
// A kernel's body is written once, and is compiled for both.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <array>
#include <cstdint>

#include "trainer/kernels/kernels.h"

#define BALLAST_DEVICE __device__ __forceinline__

namespace ballast::cuda {

constexpr int access_bytes = 16;
constexpr int half_pack = 8;   // one access of a half type, and two of fp32
constexpr int float_pack = 4;  // one access of fp32

template <int size>
using Pack = std::array<float, size>;

// The columns of a pack that is whole, and aligned in every operand. A kernel's body is given its columns as either a
// Whole or a Single.
template <int count>
struct Whole {
  static constexpr int size = count;
  static constexpr int in_pack = 0;

  int64_t first;
};

// One column of a pack that is cut short or unaligned.
struct Single {
  static constexpr int size = 1;

  int64_t first;
  int in_pack = 0;  // the column's index within its pack
};

// Calls work(index) for each index below `size`. The loop is unrolled, because an array that is indexed at run time
// can't stay in registers.
template <int size, typename Work>
BALLAST_DEVICE void repeat(const Work& work) {
#pragma unroll
  for (int index = 0; index < size; ++index) work(index);
}

// The pack whose numbers are value(0), value(1) and so on.
template <typename Columns, typename Value>
BALLAST_DEVICE Pack<Columns::size> pack_of(Columns /*columns*/, const Value& value) {
  Pack<Columns::size> pack;
  repeat<Columns::size>([&](int index) { pack[index] = value(index); });
  return pack;
}

template <typename Columns, typename Value>
BALLAST_DEVICE float sum_over(Columns /*columns*/, const Value& value) {
  float sum = 0;
  repeat<Columns::size>([&](int index) { sum += value(index); });
  return sum;
}

// How a number type fills the 32-bit words that an access moves.
template <typename T>
struct Number;

template <>
struct Number<float> {
  BALLAST_DEVICE static float widen(float value) { return value; }
  BALLAST_DEVICE static float narrow(float value) { return value; }
  BALLAST_DEVICE static float in_word(uint32_t word, int /*index*/) { return __uint_as_float(word); }
  BALLAST_DEVICE static uint32_t word_of(const float* values) { return __float_as_uint(values[0]); }
};

template <>
struct Number<__nv_bfloat16> {
  BALLAST_DEVICE static float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
  BALLAST_DEVICE static __nv_bfloat16 narrow(float value) { return __float2bfloat16_rn(value); }
  BALLAST_DEVICE static float in_word(uint32_t word, int index) {
    return __uint_as_float(index == 0 ? word << 16U : word & 0xFFFF0000U);
  }
  BALLAST_DEVICE static uint32_t word_of(const float* values) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(values[0], values[1]);
    return *reinterpret_cast<const uint32_t*>(&pair);
  }
};

template <>
struct Number<__half> {
  BALLAST_DEVICE static float widen(__half value) { return __half2float(value); }
  BALLAST_DEVICE static __half narrow(float value) { return __float2half_rn(value); }
  BALLAST_DEVICE static float in_word(uint32_t word, int index) {
    return widen(__ushort_as_half(static_cast<uint16_t>(index == 0 ? word : word >> 16U)));
  }
  BALLAST_DEVICE static uint32_t word_of(const float* values) {
    const __half2 pair = __floats2half2_rn(values[0], values[1]);
    return *reinterpret_cast<const uint32_t*>(&pair);
  }
};

// Loads two words in one access of 8 bytes, or more words in accesses of 16 bytes.
template <int count>
BALLAST_DEVICE std::array<uint32_t, count> load_words(const void* from) {
  if constexpr (count == 2) {
    const uint2 words = *static_cast<const uint2*>(from);
    return {words.x, words.y};
  } else {
    std::array<uint32_t, count> all;
    repeat<count / 4>([&](int access) {
      const uint4 words = static_cast<const uint4*>(from)[access];
      all[4 * access] = words.x;
      all[4 * access + 1] = words.y;
      all[4 * access + 2] = words.z;
      all[4 * access + 3] = words.w;
    });
    return all;
  }
}

// __stwb is an ordinary store. nvcc would split a plain assignment into single words, in order to share one of them
// with the code for the end of a row.
template <int count>
BALLAST_DEVICE void store_words(void* to, const std::array<uint32_t, count>& all) {
  if constexpr (count == 2) {
    __stwb(static_cast<uint2*>(to), uint2{all[0], all[1]});
  } else {
    repeat<count / 4>([&](int access) {
      __stwb(static_cast<uint4*>(to) + access,
             uint4{all[4 * access], all[4 * access + 1], all[4 * access + 2], all[4 * access + 3]});
    });
  }
}

BALLAST_DEVICE uint32_t byte_of(const std::array<uint32_t, 2>& words, int index) {
  return (index < 4 ? words[0] : words[1]) >> (8 * (index % 4)) & 0xFFU;
}

// A matrix whose number type is fixed at compile time.
template <typename T>
struct Rows {
  static constexpr int per_word = sizeof(uint32_t) / sizeof(T);

  // Kernels take their inputs and outputs alike as Rows.
  static Rows of(ConstMatrix matrix) {
    return {reinterpret_cast<T*>(const_cast<std::byte*>(matrix.data)), matrix.stride};
  }
  static Rows of(std::span<const T> row) { return {const_cast<T*>(row.data()), 0}; }

  // The matrix that starts at an element of this one.
  BALLAST_DEVICE Rows from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
  BALLAST_DEVICE float at(int64_t row, int64_t column) const { return Number<T>::widen(data[row * stride + column]); }

  BALLAST_DEVICE Pack<1> load(int64_t row, Single column) const { return {at(row, column.first)}; }
  template <int size>
  BALLAST_DEVICE Pack<size> load(int64_t row, Whole<size> columns) const {
    const auto words = load_words<size / per_word>(data + row * stride + columns.first);
    return pack_of(columns, [&](int index) { return Number<T>::in_word(words[index / per_word], index % per_word); });
  }

  BALLAST_DEVICE void store(int64_t row, Single column, const Pack<1>& pack) const {
    data[row * stride + column.first] = Number<T>::narrow(pack[0]);
  }
  template <int size>
  BALLAST_DEVICE void store(int64_t row, Whole<size> columns, const Pack<Whole<size>::size>& pack) const {
    std::array<uint32_t, size / per_word> words;
    repeat<size / per_word>([&](int word) { words[word] = Number<T>::word_of(&pack[word * per_word]); });
    store_words<size / per_word>(data + row * stride + columns.first, words);
  }

  T* data;
  int64_t stride;
};

// A matrix whose number type is checked at run time, once for each pack. It serves the rare kernel calls whose operands
// differ in type, as a V100's do when the job stores bf16. The build then needs no kernel for each combination of
// types.
struct AnyRows {
  static AnyRows of(ConstMatrix matrix) { return {const_cast<std::byte*>(matrix.data), matrix.stride, matrix.type}; }

  template <typename Work>
  BALLAST_DEVICE auto typed(const Work& work) const {
    if (type == NumberType::bf16) return work(Rows<__nv_bfloat16>{static_cast<__nv_bfloat16*>(data), stride});
    if (type == NumberType::fp16) return work(Rows<__half>{static_cast<__half*>(data), stride});
    return work(Rows<float>{static_cast<float*>(data), stride});
  }
  BALLAST_DEVICE AnyRows from(int64_t row, int64_t column) const {
    return {typed([&](auto rows) { return static_cast<void*>(rows.from(row, column).data); }), stride, type};
  }
  template <typename Columns>
  BALLAST_DEVICE Pack<Columns::size> load(int64_t row, Columns columns) const {
    return typed([&](auto rows) { return rows.load(row, columns); });
  }
  template <typename Columns>
  BALLAST_DEVICE void store(int64_t row, Columns columns, const Pack<Columns::size>& pack) const {
    typed([&](auto rows) { rows.store(row, columns, pack); });
  }

  void* data;
  int64_t stride;
  NumberType type;
};

template <typename To, typename Columns>
BALLAST_DEVICE void add_to(To to, int64_t row, Columns columns, const Pack<Columns::size>& pack) {
  const auto before = to.load(row, columns);
  to.store(row, columns, pack_of(columns, [&](int index) { return before[index] + pack[index]; }));
}

template <typename To, typename Columns>
BALLAST_DEVICE void write_to(To to, int64_t row, Columns columns, const Pack<Columns::size>& pack, Write write) {
  const auto before = write == Write::add ? to.load(row, columns) : Pack<Columns::size>{};
  to.store(row, columns, pack_of(columns, [&](int index) { return before[index] + pack[index]; }));
}

// Calls `work` with the matrix as Rows of its type.
template <typename Work>
void with_type(ConstMatrix matrix, const Work& work) {
  if (matrix.type == NumberType::bf16) return work(Rows<__nv_bfloat16>::of(matrix));
  if (matrix.type == NumberType::fp16) return work(Rows<__half>::of(matrix));
  work(Rows<float>::of(matrix));
}

// Calls `work` with all the matrices as Rows if they have one type, and as AnyRows if they don't.
template <typename Work, typename... Others>
void with_common_type(const Work& work, ConstMatrix first, Others... others) {
  if (((!others.empty() && others.type != first.type) || ...)) return work(AnyRows::of(first), AnyRows::of(others)...);
  with_type(first, [&](auto rows) { work(rows, decltype(rows)::of(others)...); });
}

inline bool is_aligned(ConstMatrix matrix) {
  return matrix.empty() || (reinterpret_cast<uintptr_t>(matrix.data) % access_bytes == 0 &&
                            (matrix.rows == 1 || matrix.stride * size_of(matrix.type) % access_bytes == 0));
}

template <typename T>
bool is_aligned(std::span<T> row) {
  return reinterpret_cast<uintptr_t>(row.data()) % access_bytes == 0;
}

// The rows and columns that a kernel covers, and whether its whole packs are aligned in every operand.
struct Extent {
  template <typename... Operands>
  static Extent of(ConstMatrix shape, Operands... others) {
    return {shape.rows, shape.columns, is_aligned(shape) && (is_aligned(others) && ...)};
  }
  template <typename T, typename... Operands>
  static Extent of(std::span<T> row, Operands... others) {
    return {1, std::ssize(row), is_aligned(row) && (is_aligned(others) && ...)};
  }

  // Calls work(columns) for the pack that starts at `column`: once with a Whole if the pack is whole and aligned, and
  // otherwise with a Single for each of its columns.
  template <int size, typename Work>
  BALLAST_DEVICE void for_pack(int64_t column, const Work& work) const {
    if (aligned && column + size <= columns) return work(Whole<size>{column});
#pragma unroll 1
    for (int index = 0; index < size && column + index < columns; ++index) work(Single{column + index, index});
  }

  int64_t rows;
  int64_t columns;
  bool aligned;
};

}  // namespace ballast::cuda
