// The kernels that update weights. Their arrays are one row.
#include <cfloat>

#include "io/weights/quantized.h"
#include "trainer/cuda/kernels/own_kernels.h"
#include "trainer/cuda/kernels/sums.cuh"
#include "trainer/kernels/nibbles.h"

namespace ballast::cuda {
namespace {

using Floats = Rows<float>;

// The fp32 masters, and their copy in the type that is gathered, if they have one.
template <typename Copy>
struct Weights {
  Floats masters;
  Copy copy;

  template <typename Columns>
  BALLAST_DEVICE void store(Columns columns, const Pack<Columns::size>& values) const {
    masters.store(0, columns, values);
    if (copy.data != nullptr) copy.store(0, columns, values);
  }
};

template <typename Work>
void with_weights(std::span<float> masters, Matrix copy, const Work& work) {
  with_type(copy.empty() ? Matrix() : copy,
            [&](auto view) { work(Weights<decltype(view)>{Floats::of(masters), view}); });
}

template <int size>
struct Moments {
  using Values = Pack<size>;

  BALLAST_DEVICE Moments after(const Values& gradient, const AdamWSpec& spec) const {
    Moments next;
    repeat<size>([&](int i) {
      const float scaled = gradient[i] * spec.gradient_scale;
      next.first[i] = first[i] * spec.beta1 + scaled * spec.one_minus_beta1;
      next.second[i] = second[i] * spec.beta2 + scaled * spec.one_minus_beta2 * scaled;
    });
    return next;
  }

  BALLAST_DEVICE Values updated(Values weights, const AdamWSpec& spec) const {
    repeat<size>([&](int i) {
      weights[i] = weights[i] * spec.decay -
                   first[i] / (sqrtf(second[i]) * spec.second_correction + spec.epsilon) * spec.step_size;
    });
    return weights;
  }

  Values first, second;
};

template <typename Weights>
struct AdamW {
  static constexpr int pack = float_pack;
  Floats gradient, first, second;
  Weights weights;
  AdamWSpec spec;

  template <typename Columns>
  BALLAST_DEVICE void operator()(int64_t /*row*/, Columns columns) const {
    const auto values = weights.masters.load(0, columns);
    const auto moments =
        Moments<Columns::size>{first.load(0, columns), second.load(0, columns)}.after(gradient.load(0, columns), spec);
    first.store(0, columns, moments.first);
    second.store(0, columns, moments.second);
    weights.store(columns, moments.updated(values, spec));
  }
};

using Table = std::array<float, 256>;

// A team's block of one of AdamW's moments in 8 bits. It is rounded as encode_moment rounds it.
struct CodedBlock {
  BALLAST_DEVICE Pack<1> decode(Single column) const { return {levels[codes[column.first]] * old_scale}; }
  BALLAST_DEVICE Pack<half_pack> decode(Whole<half_pack> columns) const {
    const auto words = load_words<2>(codes + columns.first);
    return pack_of(columns, [&](int i) { return levels[byte_of(words, i)] * old_scale; });
  }

  // A NaN counts as infinite, so that it isn't lost.
  template <typename Columns>
  BALLAST_DEVICE void note(Columns /*columns*/, const Pack<Columns::size>& values) {
    repeat<Columns::size>([&](int i) { largest = fmaxf(largest, values[i] <= FLT_MAX ? fabsf(values[i]) : INFINITY); });
  }
  BALLAST_DEVICE float new_scale() const { return fmaxf(largest, FLT_MIN); }

  BALLAST_DEVICE uint32_t code_of(float moment) const {
    const float value = moment * (1 / new_scale());
    uint32_t code = 0;
    repeat<8>([&](int bit) {
      const uint32_t next = code + (128U >> bit);
      if (value - levels[next - 1] > levels[next] - value) code = next;
    });
    return keeps_above_zero && code == 0 && moment > 0 ? 1 : code;
  }
  BALLAST_DEVICE void encode(Single column, const Pack<1>& values) const {
    codes[column.first] = static_cast<uint8_t>(code_of(values[0]));
  }
  BALLAST_DEVICE void encode(Whole<half_pack> columns, const Pack<half_pack>& values) const {
    std::array<uint32_t, 2> words{};
    repeat<half_pack>([&](int i) { words[i / 4] |= code_of(values[i]) << (8 * (i % 4)); });
    store_words<2>(codes + columns.first, words);
  }

  uint8_t* codes;
  const Table& levels;
  float old_scale;
  bool keeps_above_zero;
  float largest = 0;
};

// A warp takes a block of the moments, and each lane one pack. It computes them twice: first for the new scales.
template <typename Weights>
struct AdamW8Bit {
  static_assert(warp_lanes * half_pack == moment_block_elements && std::tuple_size_v<Table> == block_lanes);
  Floats gradient;
  uint8_t *first_codes, *second_codes;
  float *first_scales, *second_scales;
  Weights weights;
  Extent extent;
  const Levels* levels;
  AdamWSpec spec;

  BALLAST_DEVICE void operator()(Team /*team*/) const {
    __shared__ Table with_sign;
    __shared__ Table without_sign;
    const unsigned thread = threadIdx.y * warp_lanes + threadIdx.x;
    with_sign[thread] = levels->with_sign[thread];
    without_sign[thread] = levels->without_sign[thread];
    __syncthreads();

    const int64_t block = Team::number();
    if (block * moment_block_elements >= extent.columns) return;
    const int64_t column = block * moment_block_elements + Team::lane() * half_pack;
    CodedBlock first{first_codes, with_sign, first_scales[block], false};
    CodedBlock second{second_codes, without_sign, second_scales[block], true};
    const auto moments_of = [&](auto columns) {
      return Moments<decltype(columns)::size>{first.decode(columns), second.decode(columns)}.after(
          gradient.load(0, columns), spec);
    };
    extent.for_pack<half_pack>(column, [&](auto columns) {
      const auto moments = moments_of(columns);
      first.note(columns, moments.first);
      second.note(columns, moments.second);
    });
    first.largest = Team::max(first.largest);
    second.largest = Team::max(second.largest);

    extent.for_pack<half_pack>(column, [&](auto columns) {
      const auto moments = moments_of(columns);
      weights.store(columns, moments.updated(weights.masters.load(0, columns), spec));
      first.encode(columns, moments.first);
      second.encode(columns, moments.second);
    });
    if (Team::lane() != 0) return;
    first_scales[block] = first.largest == 0 ? 0 : first.new_scale();
    second_scales[block] = second.largest == 0 ? 0 : second.new_scale();
  }
};

// A warp takes a block of the moments, and each lane four weights, whose codes are two bytes of each moment.
template <typename Weights>
struct AdamW4Bit {
  static_assert(warp_lanes * float_pack == nibbles::block_elements);
  Floats gradient;
  uint8_t *first_codes, *second_codes;
  float *first_scales, *second_scales;
  Weights weights;
  int64_t count;
  bool aligned;
  AdamWSpec spec;

  BALLAST_DEVICE Pack<float_pack> decode(bool has_sign, const uint8_t* codes, float scale, int64_t first) const {
    return pack_of(Whole<float_pack>{first}, [&](int i) {
      const int byte = first + i < count ? codes[(first + i) / 2] : 0;
      return first + i < count ? scale * nibbles::level(has_sign, i % 2 == 0 ? byte / 16 : byte % 16) : 0.0F;
    });
  }

  // Returns the block's scale. A NaN counts as infinite, so that it isn't lost.
  BALLAST_DEVICE float encode(bool has_sign, const Pack<float_pack>& values, uint8_t* codes, int64_t first) const {
    float scale = nibbles::least_scale;
    repeat<float_pack>([&](int i) { scale = fmaxf(scale, values[i] <= FLT_MAX ? fabsf(values[i]) : INFINITY); });
    scale = Team::max(scale);
    repeat<float_pack / 2>([&](int pair) {
      const int64_t even = first + int64_t{2} * pair;
      const int odd = even + 1 < count ? nibbles::code_of(has_sign, values[2 * pair + 1] / scale) : 0;
      if (even < count)
        codes[even / 2] = static_cast<uint8_t>(16 * nibbles::code_of(has_sign, values[2 * pair] / scale) + odd);
    });
    return scale;
  }

  BALLAST_DEVICE void operator()(Team /*team*/) const {
    const int64_t block = Team::number();
    if (block * nibbles::block_elements >= count) return;
    const Whole<float_pack> own{block * nibbles::block_elements + int64_t{Team::lane()} * float_pack};
    const bool is_whole = aligned && own.first + float_pack <= count;
    const auto load = [&](Floats row) {
      if (is_whole) return row.load(0, own);
      return pack_of(own, [&](int i) { return own.first + i < count ? row.at(0, own.first + i) : 0.0F; });
    };
    const auto moments = Moments<float_pack>{decode(true, first_codes, first_scales[block], own.first),
                                             decode(false, second_codes, second_scales[block], own.first)}
                             .after(load(gradient), spec);
    const auto updated = moments.updated(load(weights.masters), spec);
    if (is_whole) weights.store(own, updated);
    repeat<float_pack>([&](int i) {
      if (!is_whole && own.first + i < count) weights.store(Single{own.first + i}, {updated[i]});
    });
    const float first_scale = encode(true, moments.first, first_codes, own.first);
    const float second_scale = encode(false, moments.second, second_codes, own.first);
    if (Team::lane() != 0) return;
    first_scales[block] = first_scale;
    second_scales[block] = second_scale;
  }
};

// Adafactor's run of a matrix's elements, as the whole rows that it touches.
struct Run {
  Run(std::span<const float> values, FactoredSpec factored)
      : gradient(Floats::of(values)),
        count(std::ssize(values)),
        first_row(factored.first / factored.columns),
        first_column(factored.first % factored.columns),
        spec(factored) {}

  // If the run and the matrix's rows both start and end between packs, no pack lies partly in the run.
  template <typename... Operands>
  Extent extent(Operands... operands) const {
    const bool between_packs = count % half_pack == 0 && first_column % half_pack == 0 && spec.columns % half_pack == 0;
    return {count == 0 ? 0 : divide_up(first_column + count, spec.columns), spec.columns,
            between_packs && (is_aligned(operands) && ...)};
  }

  // Where a row's column is in the run, if it is there.
  BALLAST_DEVICE int64_t place(int64_t row, int64_t column) const { return row * spec.columns + column - first_column; }
  BALLAST_DEVICE bool has(int64_t row, int64_t column) const {
    return place(row, column) >= 0 && place(row, column) < count;
  }

  // The scaled gradient, which is 0 outside the run.
  template <typename Columns>
  BALLAST_DEVICE Pack<Columns::size> load(int64_t row, Columns columns) const {
    if (!has(row, columns.first)) return {};
    const auto values = gradient.load(0, Columns{place(row, columns.first)});
    return pack_of(columns, [&](int i) { return values[i] * spec.gradient_scale; });
  }

  Floats gradient;
  int64_t count, first_row, first_column;
  FactoredSpec spec;
};

struct SumRows {
  Squares<Run> terms;
  Extent extent;
  float* sums;

  BALLAST_DEVICE void operator()(Team /*team*/) const {
    const int64_t row = Team::number();
    float sum = 0;
    Team::for_packs<float_pack>(extent, row, [&](auto columns) {
      const auto values = terms.load(row, columns);
      sum += sum_over(columns, [&](int i) { return values[i]; });
    });
    sum = Team::sum(sum);
    if (row < extent.rows && Team::lane() == 0) sums[row] += sum;
  }
};

// The scaled gradient times its row's and its column's factor.
struct FactoredChange {
  Run run;
  const float* factors;

  template <typename Columns>
  BALLAST_DEVICE Pack<Columns::size> load(int64_t row, Columns columns) const {
    if (!run.has(row, columns.first)) return {};
    const auto scaled = run.load(row, columns);
    const float* of_columns = factors + run.spec.rows + columns.first;
    return pack_of(columns, [&](int i) { return scaled[i] * of_columns[i] * factors[run.first_row + row]; });
  }
};

template <typename Weights>
struct FactoredUpdate {
  static constexpr int pack = float_pack;
  FactoredChange changes;
  Weights weights;
  float decay, step_size;

  template <typename Columns>
  BALLAST_DEVICE void operator()(int64_t row, Columns columns) const {
    if (!changes.run.has(row, columns.first)) return;
    const Columns own{changes.run.place(row, columns.first)};
    const auto change = changes.load(row, columns);
    const auto values = weights.masters.load(0, own);
    weights.store(own, pack_of(own, [&](int i) { return values[i] * decay - change[i] * step_size; }));
  }
};

}  // namespace

void OwnKernels::adamw(std::span<const float> gradient, std::span<float> weights, std::span<float> first,
                       std::span<float> second, Matrix copy, AdamWSpec spec) {
  with_weights(weights, copy, [&](auto both) {
    each(stream_, Extent::of(weights, gradient, first, second, copy),
         AdamW<decltype(both)>{Floats::of(gradient), Floats::of(first), Floats::of(second), both, spec});
  });
}

void OwnKernels::adamw_8bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                            std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales,
                            Matrix copy, AdamWSpec spec) {
  with_weights(weights, copy, [&](auto both) {
    by_teams(stream_, std::ssize(first_scales), block_with(warp_lanes),
             AdamW8Bit<decltype(both)>{Floats::of(gradient), first.data(), second.data(), first_scales.data(),
                                       second_scales.data(), both, Extent::of(weights, gradient, first, second, copy),
                                       levels_, spec});
  });
}

void OwnKernels::adamw_4bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                            std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales,
                            Matrix copy, AdamWSpec spec) {
  with_weights(weights, copy, [&](auto both) {
    by_teams(stream_, std::ssize(first_scales), block_with(warp_lanes),
             AdamW4Bit<decltype(both)>{Floats::of(gradient), first.data(), second.data(), first_scales.data(),
                                       second_scales.data(), both, std::ssize(weights),
                                       Extent::of(weights, gradient, copy).aligned, spec});
  });
}

void OwnKernels::factored_sums(std::span<const float> gradient, std::span<float> sums, FactoredSpec spec) {
  const Run run(gradient, spec);
  const Extent extent = run.extent(gradient);
  by_teams(stream_, extent.rows, team_block(spec.columns, float_pack),
           SumRows{{run}, extent, slice(sums, run.first_row, extent.rows).data()});
  add_column_sums(stream_, Squares<Run>{run}, extent,
                  {std::as_writable_bytes(slice(sums, spec.rows, spec.columns)), NumberType::fp32}, scratch_);
}

void OwnKernels::factored_norm(std::span<const float> gradient, std::span<const float> factors, std::span<double> total,
                               FactoredSpec spec) {
  const Run run(gradient, spec);
  add_sum<float_pack>(stream_, Squares<FactoredChange>{{run, factors.data()}}, run.extent(gradient), total, scratch_);
}

void OwnKernels::factored_update(std::span<const float> gradient, std::span<const float> factors,
                                 std::span<float> weights, Matrix copy, FactoredSpec spec, float decay,
                                 float step_size) {
  const Run run(gradient, spec);
  with_weights(weights, copy, [&](auto both) {
    each(stream_, run.extent(gradient, weights, copy),
         FactoredUpdate<decltype(both)>{{run, factors.data()}, both, decay, step_size});
  });
}

}  // namespace ballast::cuda
