// Stores AdamW's moments as 4-bit codes, with the levels of Li et al. (2023) that torchao's AdamW4bit uses. A block of
// moments has one scale, which is its largest magnitude. Two codes share a byte, and the one with the even index is in
// the high half. `has_sign` is true for the first moment, and false for the second.
#pragma once

#include <algorithm>

#include "trainer/kernels/scalar_math.h"

namespace ballast::nibbles {

constexpr int64_t block_elements = 128;
constexpr float least_scale = 1e-12F;

// The fraction of the block's scale that a code stands for. The second moment's levels are evenly spaced, and leave out
// 0, which would turn an update into a division by epsilon. The first moment has 0, then on each side of 0 three
// decades with 1, 2 and 4 levels, and lastly 1.
BALLAST_ANYWHERE float level(bool has_sign, int code) {
  if (!has_sign) return static_cast<float>(code + 1) / 16;
  if (code == 15) return 1;
  const auto steps = static_cast<float>(code < 7 ? 7 - code : code - 7);
  const float small = steps < 2 ? 0.0055F * steps : 0.0325F + 0.045F * (steps - 2);
  const float size = steps < 4 ? small : 0.2125F + 0.225F * (steps - 4);
  return code < 7 ? -size : size;
}

// The code whose level is nearest to `share`.
BALLAST_ANYWHERE int code_of(bool has_sign, float share) {
  int code = 0;
  for (int step = 8; step > 0; step /= 2)
    if (share - level(has_sign, code + step - 1) >= level(has_sign, code + step) - share) code += step;
  return code;
}

inline void decode(bool has_sign, std::span<const uint8_t> codes, float scale, std::span<float> values) {
  for (size_t at = 0; at < values.size(); ++at)
    values[at] = scale * level(has_sign, at % 2 == 0 ? codes[at / 2] / 16 : codes[at / 2] % 16);
}

// Returns the block's scale.
inline float encode(bool has_sign, std::span<const float> values, std::span<uint8_t> codes) {
  float scale = least_scale;
  for (const float value : values) scale = std::max(scale, std::isnan(value) ? INFINITY : std::abs(value));
  for (size_t at = 0; at < values.size(); at += 2) {
    const int odd = at + 1 < values.size() ? code_of(has_sign, values[at + 1] / scale) : 0;
    codes[at / 2] = static_cast<uint8_t>(16 * code_of(has_sign, values[at] / scale) + odd);
  }
  return scale;
}

}  // namespace ballast::nibbles
