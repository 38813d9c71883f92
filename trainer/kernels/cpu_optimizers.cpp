// The CPU kernels that update weights.
#include <array>
#include <numeric>

#include "io/weights/quantized.h"
#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/float_rows.h"
#include "trainer/kernels/nibbles.h"

namespace ballast {
namespace {

void write_copy(std::span<const float> weights, Matrix copy, int64_t first, int64_t count) {
  if (!copy.empty()) vector::narrow(weights.data() + first, copy.at(0, first), copy.type, count);
}

// Calls work(first, count, row, column) for each part of a matrix's row among the run's `total` elements.
template <typename Work>
void for_row_parts(int64_t total, FactoredSpec spec, const Work& work) {
  for (int64_t first = 0; first < total;) {
    const int64_t column = (spec.first + first) % spec.columns;
    const int64_t count = std::min({spec.columns - column, total - first, piece_elements});
    work(first, count, (spec.first + first) / spec.columns, column);
    first += count;
  }
}

template <typename Work>
void for_factored_updates(std::span<const float> gradient, std::span<const float> factors, FactoredSpec spec,
                          const Work& work) {
  std::array<float, piece_elements> update;
  for_row_parts(std::ssize(gradient), spec, [&](int64_t first, int64_t count, int64_t row, int64_t column) {
    vector::affine(&gradient[first], spec.gradient_scale, 0, update.data(), count);
    vector::multiply(update.data(), &factors[spec.rows + column], update.data(), count);
    vector::affine(update.data(), factors[row], 0, update.data(), count);
    work(first, count, update.data());
  });
}

}  // namespace

void CpuKernels::sum_squares(ConstMatrix x, std::span<double> total) {
  std::vector<double> sums(static_cast<size_t>(x.columns / piece_elements + 1));
  for (int64_t row = 0; row < x.rows; ++row) {
    for_pieces(x.columns, [&](int64_t first, int64_t count) {
      FloatRows piece(x.part(row, 1, first, count));
      const float* values = piece.read(0);
      sums[first / piece_elements] += vector::dot(values, values, count);
    });
  }
  total[0] = std::accumulate(sums.begin(), sums.end(), total[0]);
}

void CpuKernels::adamw(std::span<const float> gradient, std::span<float> weights, std::span<float> first,
                       std::span<float> second, Matrix copy, AdamWSpec spec) {
  for_pieces(std::ssize(weights), [&](int64_t at, int64_t count) {
    vector::adamw(&gradient[at], &weights[at], &first[at], &second[at], spec, count);
    write_copy(weights, copy, at, count);
  });
}

void CpuKernels::adamw_8bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                            std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales,
                            Matrix copy, AdamWSpec spec) {
  static_assert(piece_elements % moment_block_elements == 0);
  for_pieces(std::ssize(weights), [&](int64_t start, int64_t size) {
    std::array<float, 2 * moment_block_elements> moments;
    for (int64_t at = start; at < start + size; at += moment_block_elements) {
      const int64_t count = std::min(moment_block_elements, start + size - at);
      const int64_t block = at / moment_block_elements;
      const auto means = slice<float>(moments, 0, count);
      const auto squares = slice<float>(moments, moment_block_elements, count);
      decode_moment(Moment::first, slice(first, at, count), first_scales[block], means);
      decode_moment(Moment::second, slice(second, at, count), second_scales[block], squares);
      vector::adamw(&gradient[at], &weights[at], means.data(), squares.data(), spec, count);
      first_scales[block] = encode_moment(Moment::first, means, slice(first, at, count));
      second_scales[block] = encode_moment(Moment::second, squares, slice(second, at, count));
    }
    write_copy(weights, copy, start, size);
  });
}

void CpuKernels::adamw_4bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                            std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales,
                            Matrix copy, AdamWSpec spec) {
  static_assert(piece_elements % nibbles::block_elements == 0);
  for_pieces(std::ssize(weights), [&](int64_t start, int64_t size) {
    std::array<float, 2 * nibbles::block_elements> moments;
    for (int64_t at = start; at < start + size; at += nibbles::block_elements) {
      const int64_t count = std::min(nibbles::block_elements, start + size - at);
      const int64_t block = at / nibbles::block_elements;
      const auto means = slice<float>(moments, 0, count);
      const auto squares = slice<float>(moments, nibbles::block_elements, count);
      nibbles::decode(true, first.subspan(at / 2), first_scales[block], means);
      nibbles::decode(false, second.subspan(at / 2), second_scales[block], squares);
      vector::adamw(&gradient[at], &weights[at], means.data(), squares.data(), spec, count);
      first_scales[block] = nibbles::encode(true, means, first.subspan(at / 2));
      second_scales[block] = nibbles::encode(false, squares, second.subspan(at / 2));
    }
    write_copy(weights, copy, start, size);
  });
}

void CpuKernels::factored_sums(std::span<const float> gradient, std::span<float> sums, FactoredSpec spec) {
  std::array<float, piece_elements> scaled;
  ColumnSums of_columns(&sums[spec.rows], spec.columns);
  for_row_parts(std::ssize(gradient), spec, [&](int64_t first, int64_t count, int64_t row, int64_t column) {
    vector::affine(&gradient[first], spec.gradient_scale, 0, scaled.data(), count);
    sums[row] += vector::dot(scaled.data(), scaled.data(), count);
    vector::add_product(scaled.data(), scaled.data(), of_columns.for_row(row) + column, count);
  });
}

void CpuKernels::factored_norm(std::span<const float> gradient, std::span<const float> factors, std::span<double> total,
                               FactoredSpec spec) {
  for_factored_updates(gradient, factors, spec, [&](int64_t, int64_t count, const float* update) {
    total[0] += vector::dot(update, update, count);
  });
}

void CpuKernels::factored_update(std::span<const float> gradient, std::span<const float> factors,
                                 std::span<float> weights, Matrix copy, FactoredSpec spec, float decay,
                                 float step_size) {
  for_factored_updates(gradient, factors, spec, [&](int64_t first, int64_t count, const float* update) {
    vector::affine(&weights[first], decay, 0, &weights[first], count);
    vector::add_scaled(update, -step_size, &weights[first], count);
    write_copy(weights, copy, first, count);
  });
}

}  // namespace ballast
