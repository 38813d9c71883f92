#include "trainer/layers/buffer_layout.h"

#include <algorithm>

#include "trainer/plan/limits.h"

namespace ballast {
namespace {

int64_t columns_of(const DeclaredBuffer& buffer, const AdapterUse& adapters, NumberType compute_type) {
  using enum BufferShape::Need;
  if (buffer.need == for_each_adapter)
    return adapters.ranks[buffer.product.index] * std::max<int64_t>(1, buffer.columns);
  if (buffer.need == for_dropout)
    return adapters.has_dropout && adapters.ranks[buffer.product.index] > 0 ? buffer.columns : 0;
  if (buffer.need >= for_dora) {
    const int64_t ranks = adapters.has_magnitudes ? adapters.ranks[buffer.product.index] : 0;
    return buffer.need == for_dora && ranks > 0 ? buffer.columns : ranks;
  }
  return buffer.need == in_half_precision && compute_type == NumberType::fp32 ? 0 : buffer.columns;
}

int64_t rows_of(Height height, BufferSizes sizes) {
  if (height == Height::tokens) return sizes.tokens;
  return height == Height::tile ? sizes.tile : sizes.chunk;
}

}  // namespace

BufferLayout::BufferLayout(const Declared& declared, const AdapterUse& adapters, BufferSizes sizes,
                           bool is_recomputed) {
  std::vector<int64_t> scope_bytes(declared.outer_scopes.size());
  places_.reserve(declared.buffers.size());
  for (const DeclaredBuffer& buffer : declared.buffers) {
    const NumberType type = buffer.is_fp32 ? NumberType::fp32 : sizes.compute_type;
    if (buffer.is_cached) {
      const int64_t rows = buffer.rows * sizes.cache_slots;
      places_.push_back({cached_bytes_, rows, buffer.columns, type, false, false, true});
      cached_bytes_ += round_up(rows * buffer.columns * size_of(type), buffer_alignment);
      continue;
    }
    const bool has_every_token = buffer.is_saved && (buffer.height == Height::tokens || !is_recomputed);
    const int64_t columns = columns_of(buffer, adapters, sizes.compute_type);
    const int64_t own_rows = buffer.need == BufferShape::Need::for_dora_square ? columns : buffer.rows;
    const int64_t rows = own_rows > 0 ? own_rows : rows_of(has_every_token ? Height::tokens : buffer.height, sizes);
    int64_t& used = buffer.is_saved ? saved_bytes_ : scope_bytes[buffer.scope];
    places_.push_back({used, rows, columns, type, buffer.is_saved, has_every_token, false});
    used += round_up(rows * columns * size_of(type), buffer_alignment);
  }

  // A scope starts where the one around it ends, so neighbours lie over each other.
  std::vector<int64_t> starts(scope_bytes.size());
  for (size_t scope = 0; scope < starts.size(); ++scope) {
    if (const int outer = declared.outer_scopes[scope]; outer >= 0) starts[scope] = starts[outer] + scope_bytes[outer];
    scratch_bytes_ = std::max(scratch_bytes_, starts[scope] + scope_bytes[scope]);
  }
  for (size_t index = 0; index < places_.size(); ++index)
    if (!places_[index].is_saved && !places_[index].is_cached)
      places_[index].offset += starts[declared.buffers[index].scope];
}

std::vector<BoundBuffer> BufferLayout::bind(Bytes saved, Bytes scratch, Bytes cached) const {
  std::vector<BoundBuffer> buffers;
  buffers.reserve(places_.size());
  for (const Place& it : places_) {
    const Bytes of_one_step = it.is_saved ? saved : scratch;
    const Bytes memory = slice(it.is_cached ? cached : of_one_step, it.offset, it.rows * it.columns * size_of(it.type));
    buffers.push_back({Matrix(memory, it.type, it.rows, it.columns), it.has_every_token});
  }
  return buffers;
}

}  // namespace ballast
