// The loss, and attention's capped softmax. A team reads its row once for the softmax's sum, and once more for the
// gradient.
#include <cfloat>

#include "trainer/cuda/kernels/own_kernels.h"
#include "trainer/cuda/kernels/sums.cuh"

namespace ballast::cuda {
namespace {

BALLAST_DEVICE float capped(float x, float cap) { return cap * tanhf(x / cap); }

// The slope of `capped`, from its result.
BALLAST_DEVICE float cap_slope(float y, float cap) { return 1 - (y / cap) * (y / cap); }

template <typename Logits, typename Gradient>
struct CrossEntropy {
  // A pack of the narrower of the two types is one access.
  static constexpr int pack = float_pack * std::max(Logits::per_word, Gradient::per_word);
  Logits logits;
  const int32_t* targets;
  const float* weights;
  Gradient d_logits;
  float* losses;
  Extent extent;
  double* results;  // each row's loss, and after those, whether each row was predicted rightly
  LossSpec spec;

  template <typename Columns>
  BALLAST_DEVICE Pack<Columns::size> load(int64_t row, Columns columns) const {
    const auto values = logits.load(row, columns);
    return spec.cap > 0 ? pack_of(columns, [&](int i) { return capped(values[i], spec.cap); }) : values;
  }

  BALLAST_DEVICE void operator()(Team /*team*/) const {
    const int64_t row = Team::number();
    const bool has_row = row < extent.rows;
    const int64_t target = has_row ? targets[row] : 0;
    const float chosen = has_row ? load(row, Single{target})[0] : 0;  // before any lane can replace it by its gradient

    // Each lane sums relative to the largest logit that it has seen so far. The target is left out, as 1 less its
    // probability would lose its digits when the model is sure.
    float own_largest = fmaxf(chosen, -FLT_MAX);
    float others = 0;
    bool is_beaten = false;
    Team::for_packs<pack>(extent, row, [&](auto columns) {
      const auto values = load(row, columns);
      const auto place = static_cast<int>(target - columns.first);
      const float before = own_largest;
      repeat<decltype(columns)::size>([&](int i) {
        own_largest = fmaxf(own_largest, values[i]);
        is_beaten = is_beaten || (i < place && values[i] == chosen);  // the first of equal logits is the prediction
      });
      others = others * expf(before - own_largest) +
               sum_over(columns, [&](int i) { return i == place ? 0.0F : expf(values[i] - own_largest); });
    });
    const float largest = Team::max(own_largest);
    others = Team::sum(others * expf(own_largest - largest));
    is_beaten = Team::max(is_beaten ? 1.0F : 0.0F) > 0 || chosen != largest;
    const float sum = others + expf(chosen - largest);
    if (has_row && Team::lane() == 0) {
      const float loss = logf(sum) + (largest - chosen);
      if (losses != nullptr) losses[row] = loss;
      results[row] = loss;
      results[extent.rows + row] = is_beaten ? 0 : 1;
    }
    if (d_logits.data == nullptr) return;

    const float factor = (has_row && weights != nullptr ? spec.scale * weights[row] : spec.scale) / sum;
    Team::for_packs<pack>(extent, row, [&](auto columns) {
      const auto values = load(row, columns);
      const auto place = static_cast<int>(target - columns.first);
      d_logits.store(row, columns, pack_of(columns, [&](int i) {
                       const float slope = spec.cap > 0 ? cap_slope(values[i], spec.cap) : 1;
                       return (i == place ? -others : expf(values[i] - largest)) * factor * slope;
                     }));
    });
  }
};

template <typename View>
struct CappedSoftmax {
  Rows<float> scores, d_weights;
  const int32_t* positions;
  View weights, d_scores;
  Extent extent;
  SoftmaxSpec spec;

  BALLAST_DEVICE void operator()(Team /*team*/) const {
    const int64_t row = Team::number();
    const int64_t last = spec.diagonal + row;
    const int64_t first = row < extent.rows ? last - std::min<int64_t>(positions[row], spec.window - 1) : 0;
    const auto is_seen = [&](auto columns, int i) { return columns.first + i >= first && columns.first + i <= last; };
    const auto load = [&](auto columns) {
      const auto values = scores.load(row, columns);
      return pack_of(columns, [&](int i) { return is_seen(columns, i) ? capped(values[i], spec.cap) : -spec.cap; });
    };
    const auto load_passed = [&](auto columns) {
      return d_scores.data == nullptr ? Pack<decltype(columns)::size>{} : d_weights.load(row, columns);
    };

    // As in the loss, each lane sums relative to the largest score that it has seen so far.
    float own_largest = -spec.cap;
    float sum = 0;
    float mean = 0;  // of the weights' gradient, by those weights
    Team::for_packs<half_pack>(extent, row, [&](auto columns) {
      const auto values = load(columns);
      const auto passed = load_passed(columns);
      const float before = own_largest;
      repeat<decltype(columns)::size>([&](int i) { own_largest = fmaxf(own_largest, values[i]); });
      const auto terms =
          pack_of(columns, [&](int i) { return is_seen(columns, i) ? expf(values[i] - own_largest) : 0.0F; });
      const float shrinking = expf(before - own_largest);
      sum = sum * shrinking + sum_over(columns, [&](int i) { return terms[i]; });
      mean = mean * shrinking +
             sum_over(columns, [&](int i) { return is_seen(columns, i) ? terms[i] * passed[i] : 0.0F; });
    });
    const float largest = Team::max(own_largest);
    sum = Team::sum(sum * expf(own_largest - largest));
    mean = Team::sum(mean * expf(own_largest - largest)) / sum;

    Team::for_packs<half_pack>(extent, row, [&](auto columns) {
      const auto values = load(columns);
      const auto own =
          pack_of(columns, [&](int i) { return is_seen(columns, i) ? expf(values[i] - largest) / sum : 0.0F; });
      weights.store(row, columns, own);
      if (d_scores.data == nullptr) return;
      const auto passed = load_passed(columns);
      d_scores.store(row, columns, pack_of(columns, [&](int i) {
                       return is_seen(columns, i) ? own[i] * (passed[i] - mean) * cap_slope(values[i], spec.cap) : 0.0F;
                     }));
    });
  }
};

}  // namespace

void OwnKernels::capped_softmax(ConstMatrix scores, Indices positions, ConstMatrix d_weights, Matrix weights,
                                Matrix d_scores, SoftmaxSpec spec) {
  with_type(weights, [&](auto to) {
    using View = decltype(to);
    by_teams(stream_, scores.rows, team_block(scores.columns, half_pack),
             CappedSoftmax<View>{Rows<float>::of(scores), Rows<float>::of(d_weights), positions.data(), to,
                                 View::of(d_scores), Extent::of(scores, d_weights, weights, d_scores), spec});
  });
}

void OwnKernels::cross_entropy(ConstMatrix logits, Indices targets, std::span<const float> weights, Matrix d_logits,
                               std::span<float> losses, std::span<double> totals, LossSpec spec) {
  const auto results = slice(as_span<double>(scratch_), 0, 2 * logits.rows);
  with_type(logits, [&](auto from) {
    with_type(d_logits.empty() ? Matrix() : d_logits, [&](auto to) {
      using Body = CrossEntropy<decltype(from), decltype(to)>;
      by_teams(stream_, logits.rows, team_block(logits.columns, Body::pack),
               Body{from, targets.data(), weights.empty() ? nullptr : weights.data(), to,
                    losses.empty() ? nullptr : losses.data(), Extent::of(logits, d_logits), results.data(), spec});
    });
  });
  add_to_totals(stream_, results, totals.first(2));
}

}  // namespace ballast::cuda
