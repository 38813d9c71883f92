#pragma once

#include "io/config/config.h"
#include "io/weights/quantized.h"

namespace ballast {

constexpr int64_t nibble_block_elements = 128;  // this many 4-bit moments share a scale

// How the 8-bit and 4-bit AdamW store their moments: as small codes, in blocks that each have an fp32 scale.
struct MomentCoding {
  int64_t codes_per_byte;
  int64_t block_elements;
};

// Empty for an optimizer that doesn't quantise its moments.
constexpr std::optional<MomentCoding> moment_coding(OptimizerConfig::Kind kind) {
  if (kind == OptimizerConfig::Kind::adamw_8bit) return MomentCoding{1, moment_block_elements};
  if (kind == OptimizerConfig::Kind::adamw_4bit) return MomentCoding{2, nibble_block_elements};
  return {};
}

// The bytes of the fp32 master copies and the moments of this many weights. Adafactor's few statistics are left out.
constexpr int64_t optimizer_state_bytes(OptimizerConfig::Kind kind, int64_t weights) {
  if (const auto coding = moment_coding(kind))
    return 4 * weights + 2 * weights / coding->codes_per_byte + 8 * weights / coding->block_elements;
  return (kind == OptimizerConfig::Kind::adamw ? 12 : 4) * weights;
}

}  // namespace ballast
