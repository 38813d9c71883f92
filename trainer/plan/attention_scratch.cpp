#include "trainer/plan/attention_scratch.h"

#include <algorithm>

#include "trainer/plan/limits.h"

namespace ballast {
namespace {

constexpr int64_t float_bytes = sizeof(float);

// Flash attention's backward pass adds in no fixed order, and on sm_86 and sm_89 has no kernel for heads of 200 to 224.
bool suits_flash(int64_t size, NumberType type, int capability, bool deterministic) {
  return capability >= 80 && type != NumberType::fp32 && !deterministic && (size <= 192 || size == 256);
}

int64_t flash_bytes(const AttentionShape& shape, AttentionCall call) {
  const int64_t gradients = shape.heads + 2 * shape.key_heads + (shape.heads == shape.key_heads ? 0 : 2 * shape.heads);
  const int64_t rounded_size = round_up(shape.padded_size, shape.padded_size <= 128 ? 32 : 64);
  // Each sample has 128 spare tokens in the fp32 sums for the queries' gradient.
  const int64_t sums = (call.tokens + 128 * call.samples) * (rounded_size + 1);
  return call.tokens * gradients * shape.padded_size * size_of(shape.type) +
         shape.heads * (call.tokens + sums) * float_bytes;
}

int64_t efficient_bytes(const AttentionShape& shape, AttentionCall call) {
  const bool half = shape.type != NumberType::fp32;
  const int64_t elements = call.tokens * shape.heads * shape.padded_size;
  const int64_t expanded = shape.heads != shape.key_heads && !shape.copied ? 2 : 0;
  // The product of the output and its gradient, with fp32 copies of both, and its sums.
  const int64_t product = (half ? 3 : 1) * elements + 2 * call.tokens * shape.heads;
  // Every sample has the room of the longest, for its logarithms and for its tiles of sums.
  const int64_t problems = call.samples * shape.heads;
  const int64_t tile_size = round_up(shape.padded_size, shape.padded_size <= 64 ? 64 : 128);
  const int64_t query_sums = problems * round_up(call.longest, 128) * (tile_size + 2);
  const int64_t key_splits = std::min(problems * divide_up(call.longest, 64), std::max<int64_t>(problems, 200));
  const int64_t key_sums = half && shape.padded_size > 64 ? key_splits * 2 * 128 * tile_size : 0;
  return (3 + expanded) * elements * size_of(shape.type) + (product + query_sums + key_sums) * float_bytes;
}

}  // namespace

AttentionShape::AttentionShape(int64_t query_heads, int64_t key_head_count, int64_t size, NumberType number_type,
                               int capability, bool deterministic)
    : heads(query_heads),
      key_heads(key_head_count),
      padded_size(round_up(size, 8)),
      type(number_type),
      kind(suits_flash(padded_size, type, capability, deterministic) ? AttentionOperator::flash
                                                                     : AttentionOperator::efficient),
      copied(padded_size != size) {}

int64_t attention_scratch_bytes(const AttentionShape& shape, AttentionCall call) {
  constexpr int64_t most_allocations = 32;
  const int64_t copies = shape.copied ? 5 * call.tokens * shape.heads * shape.padded_size * size_of(shape.type) : 0;
  const int64_t offsets = (call.samples + 1) * int64_t{sizeof(int32_t)};
  return (shape.kind == AttentionOperator::flash ? flash_bytes : efficient_bytes)(shape, call) + copies + offsets +
         most_allocations * buffer_alignment;
}

}  // namespace ballast
