#pragma once

#include <limits>

#include "io/model/quantized.h"
#include "trainer/kernels/gpu/bodies.h"

// The bodies that update weights. Their arrays are one row.
namespace ballast::gpu {

struct Weights {
  float* masters;
  Matrix copy;

  BALLAST_BODY void update(int64_t at, float decay, float change) const {
    const float value = masters[at] * decay - change;
    masters[at] = value;
    if (copy.columns > 0) store(copy, 0, at, value);
  }
};

struct Moments {
  float first, second;

  BALLAST_BODY Moments after(float gradient, const AdamWSpec& spec) const {
    const float scaled = gradient * spec.gradient_scale;
    return {first * spec.beta1 + scaled * spec.one_minus_beta1,
            second * spec.beta2 + scaled * spec.one_minus_beta2 * scaled};
  }
  BALLAST_BODY float change(const AdamWSpec& spec) const {
    return first / (sqrtf(second) * spec.second_correction + spec.epsilon) * spec.step_size;
  }
};

struct AdamW {
  const float* gradient;
  Weights weights;
  float* first;
  float* second;
  AdamWSpec spec;

  BALLAST_BODY void operator()(int64_t /*row*/, int64_t at) const {
    const Moments moments = Moments{first[at], second[at]}.after(gradient[at], spec);
    first[at] = moments.first;
    second[at] = moments.second;
    weights.update(at, spec.decay, moments.change(spec));
  }
};

// A team takes a block. It rounds the moments as encode_moment does.
struct AdamW8Bit {
  const float* gradient;
  Weights weights;
  uint8_t *first, *second;
  float *first_scales, *second_scales;
  int64_t count;
  const Levels* levels;
  AdamWSpec spec;

  BALLAST_BODY static uint8_t nearest(const std::array<float, 256>& ascending, float value) {
    int code = 0;
    for (int step = 128; step > 0; step /= 2)
      if (value - ascending[code + step - 1] > ascending[code + step] - value) code += step;
    return static_cast<uint8_t>(code);
  }

  // NaN counts as infinite, so that it isn't lost.
  BALLAST_BODY static float magnitude(float value) {
    return std::isnan(value) ? std::numeric_limits<float>::infinity() : fabsf(value);
  }
  BALLAST_BODY static float scale_for(float largest) { return fmaxf(largest, std::numeric_limits<float>::min()); }

  BALLAST_BODY Moments moments_at(int64_t at, Moments scales) const {
    const Moments old{levels->with_sign[first[at]] * scales.first, levels->without_sign[second[at]] * scales.second};
    return old.after(gradient[at], spec);
  }

  template <typename Team>
  BALLAST_BODY void operator()(Team team, int64_t block) const {
    const Moments scales{first_scales[block], second_scales[block]};  // before any lane can replace them
    const int64_t start = block * moment_block_elements;
    const int64_t end = start + moment_block_elements < count ? start + moment_block_elements : count;
    Moments largest{0, 0};
    for (int64_t at = start + team.lane(); at < end; at += team.size()) {
      const Moments moments = moments_at(at, scales);
      largest = {fmaxf(largest.first, magnitude(moments.first)), fmaxf(largest.second, magnitude(moments.second))};
    }
    largest.first = team.max(largest.first);
    largest.second = team.max(largest.second);

    for (int64_t at = start + team.lane(); at < end; at += team.size()) {
      const Moments moments = moments_at(at, scales);
      weights.update(at, spec.decay, moments.change(spec));
      first[at] = nearest(levels->with_sign, moments.first * (1 / scale_for(largest.first)));
      const uint8_t code = nearest(levels->without_sign, moments.second * (1 / scale_for(largest.second)));
      second[at] = code == 0 && moments.second > 0 ? 1 : code;
    }
    if (team.lane() != 0) return;
    first_scales[block] = largest.first == 0 ? 0 : scale_for(largest.first);
    second_scales[block] = largest.second == 0 ? 0 : scale_for(largest.second);
  }
};

// The scaled gradient, as the whole rows that its run touches. It is 0 outside the run.
struct GradientRows {
  const float* gradient;
  int64_t count;
  int64_t first_column;
  FactoredSpec spec;

  BALLAST_BODY float operator()(int64_t row, int64_t column) const {
    const int64_t at = row * spec.columns + column - first_column;
    return at >= 0 && at < count ? gradient[at] * spec.gradient_scale : 0;
  }
};

struct FactoredChange {
  const float* gradient;
  const float* factors;
  FactoredSpec spec;

  BALLAST_BODY float operator()(int64_t /*row*/, int64_t at) const {
    const int64_t element = spec.first + at;
    return gradient[at] * spec.gradient_scale * factors[spec.rows + element % spec.columns] *
           factors[element / spec.columns];
  }
};

struct FactoredUpdate {
  FactoredChange change;
  Weights weights;
  float decay;
  float step_size;

  BALLAST_BODY void operator()(int64_t row, int64_t at) const {
    weights.update(at, decay, change(row, at) * step_size);
  }
};

}  // namespace ballast::gpu
