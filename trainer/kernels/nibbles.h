// AdamW's moments in 4 bits, with the levels of Li et al. (2023) that torchao's AdamW4bit uses. A block has one scale,
// which is its largest magnitude, and each even element is in the high half of its byte.
#pragma once

#include <algorithm>

#include "trainer/kernels/scalar_math.h"

namespace ballast::nibbles {

constexpr int64_t block_elements = 128;
constexpr float least_scale = 1e-12F;

// The second moment's levels are even and leave out 0, which would turn an update into a division by epsilon. The first
// moment's have 1, 2 and 4 steps in three decades on either side of 0, and then 1.
BALLAST_ANYWHERE float level(bool has_sign, int code) {
  if (!has_sign) return static_cast<float>(code + 1) / 16;
  if (code == 15) return 1;
  const auto steps = static_cast<float>(code < 7 ? 7 - code : code - 7);
  const float small = steps < 2 ? 0.0055F * steps : 0.0325F + 0.045F * (steps - 2);
  const float size = steps < 4 ? small : 0.2125F + 0.225F * (steps - 4);
  return code < 7 ? -size : size;
}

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
