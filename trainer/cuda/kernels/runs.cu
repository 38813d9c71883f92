// The kernels that give each run of a row's columns, such as a head, one number. For those, a row of a launch is one
// such run. The rarer element-wise kernels are here too.
#include "io/random.h"
#include "trainer/cuda/kernels/launch.cuh"
#include "trainer/cuda/kernels/own_kernels.h"
#include "trainer/kernels/scalar_math.h"

namespace ballast::cuda {
namespace {

using scalar::Floats;

Extent runs_of(ConstMatrix x, ConstMatrix other, int64_t runs) {
  const int64_t size = x.columns / runs;
  return {x.rows * runs, size, Extent::of(x, other).aligned && (runs == 1 || size % half_pack == 0)};
}

struct Fill {
  static constexpr int pack = half_pack;
  AnyRows y;
  float value;

  template <typename Columns>
  BALLAST_DEVICE void operator()(int64_t row, Columns columns) const {
    y.store(row, columns, pack_of(columns, [&](int /*index*/) { return value; }));
  }
};

struct ScaleRuns {
  static constexpr int pack = half_pack;
  AnyRows x, factors, y;
  int64_t runs, size;
  RunSpec spec;

  template <typename Columns>
  BALLAST_DEVICE void operator()(int64_t number, Columns columns) const {
    const int64_t row = number / runs;
    const int64_t run = number - row * runs;
    const float given = factors.load(row, Single{run})[0];
    const float factor = spec.takes_sigmoid ? scalar::sigmoid(given) : given;
    const Columns own{run * size + columns.first};
    const auto values = x.load(row, own);
    write_to(y, row, own, pack_of(own, [&](int i) { return values[i] * factor; }), spec.write);
  }
};

struct Multiply {
  static constexpr int pack = half_pack;
  AnyRows x, factors, y;
  Write write;

  template <typename Columns>
  BALLAST_DEVICE void operator()(int64_t row, Columns columns) const {
    const auto values = x.load(row, columns);
    const auto others = factors.load(row, columns);
    write_to(y, row, columns, pack_of(columns, [&](int i) { return values[i] * others[i]; }), write);
  }
};

struct InverseRoot {
  static constexpr int pack = float_pack;
  Rows<float> x, y;

  template <typename Columns>
  BALLAST_DEVICE void operator()(int64_t row, Columns columns) const {
    const auto values = x.load(row, columns);
    y.store(row, columns, pack_of(columns, [&](int i) { return scalar::inverse_root(values[i]); }));
  }
};

struct AddNoise {
  static constexpr int pack = half_pack;
  const int32_t* token_keys;
  AnyRows y;
  NoiseSpec spec;

  template <typename Columns>
  BALLAST_DEVICE void operator()(int64_t row, Columns columns) const {
    const uint64_t key = mix(spec.key, static_cast<uint32_t>(token_keys[row]));
    const auto noise = pack_of(
        columns, [&](int i) { return spec.bound * (2 * uniform(key, static_cast<uint64_t>(columns.first + i)) - 1); });
    write_to(y, row, columns, noise, Write::add);
  }
};

struct DotRuns {
  AnyRows a, b;  // without `b`, a run is only summed
  Floats dots;
  Extent extent;
  int64_t runs;

  BALLAST_DEVICE void operator()(Team /*team*/) const {
    const int64_t row = Team::number() / runs;
    const int64_t run = Team::number() - row * runs;
    float sum = 0;
    Team::for_packs<half_pack>(extent, Team::number(), [&](auto columns) {
      const decltype(columns) own{run * extent.columns + columns.first};
      const auto lefts = a.load(row, own);
      const auto rights = b.data != nullptr ? b.load(row, own) : pack_of(own, [](int /*index*/) { return 1.0F; });
      sum += sum_over(own, [&](int i) { return lefts[i] * rights[i]; });
    });
    sum = Team::sum(sum);
    if (Team::lane() == 0 && Team::number() < extent.rows) dots[row][run] = sum;
  }
};

struct WeighSinks {
  static constexpr int pack = 1;
  Floats log_sums;
  AnyRows sinks;
  Floats kept, lost;

  template <typename Columns>
  BALLAST_DEVICE void operator()(int64_t row, Columns columns) const {
    const int64_t head = columns.first;
    scalar::weigh_sink(log_sums[row][head], sinks.load(0, Single{head})[0], kept[row][head], lost[row][head]);
  }
};

}  // namespace

void OwnKernels::fill(Matrix y, float value) { each(stream_, Extent::of(y), Fill{AnyRows::of(y), value}); }

void OwnKernels::scale_runs(ConstMatrix x, ConstMatrix factors, Matrix y, RunSpec spec) {
  const Extent extent = runs_of(x, y, factors.columns);
  if (factors.rows == 1) factors.stride = 0;
  each(stream_, extent,
       ScaleRuns{AnyRows::of(x), AnyRows::of(factors), AnyRows::of(y), factors.columns, extent.columns, spec});
}

void OwnKernels::multiply(ConstMatrix x, ConstMatrix factors, Matrix y, Write write) {
  const Extent extent = Extent::of(x, factors, y);
  if (factors.rows == 1) factors.stride = 0;
  each(stream_, extent, Multiply{AnyRows::of(x), AnyRows::of(factors), AnyRows::of(y), write});
}

void OwnKernels::inverse_root(ConstMatrix x, Matrix y) {
  each(stream_, Extent::of(x, y), InverseRoot{Rows<float>::of(x), Rows<float>::of(y)});
}

void OwnKernels::add_noise(Indices token_keys, Matrix y, NoiseSpec spec) {
  each(stream_, Extent::of(y), AddNoise{token_keys.data(), AnyRows::of(y), spec});
}

void OwnKernels::dot_runs(ConstMatrix a, ConstMatrix b, Matrix dots) {
  const Extent extent = runs_of(a, b, dots.columns);
  by_teams(stream_, extent.rows, team_block(extent.columns, half_pack),
           DotRuns{AnyRows::of(a), AnyRows::of(b), Floats::of(dots), extent, dots.columns});
}

void OwnKernels::weigh_sinks(Matrix log_sums, ConstMatrix sinks, Matrix kept, Matrix lost) {
  each(stream_, Extent::of(log_sums),
       WeighSinks{Floats::of(log_sums), AnyRows::of(sinks), Floats::of(kept), Floats::of(lost)});
}

}  // namespace ballast::cuda
