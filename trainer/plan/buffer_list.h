#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "trainer/plan/limits.h"

namespace ballast {

// The kinds of memory. `pinned` is host memory that a GPU can copy to and from directly. A rank makes one allocation in
// each place, its arena, and all its buffers lie in the arenas.
enum class Place { device, pinned, host, disk };
constexpr std::array memory_places{Place::device, Place::pinned, Place::host};
constexpr std::array all_places{Place::device, Place::pinned, Place::host, Place::disk};

constexpr std::string_view name_of(Place place) {
  return std::array{"device", "pinned", "host", "disk"}.at(static_cast<size_t>(place));
}

// Where `count` buffers of equal size lie in a place's arena, stride() bytes apart. A Buffer of 0 bytes means that the
// rank has no such buffer.
struct Buffer {
  Place place = Place::device;
  int64_t offset = 0;
  int64_t bytes = 0;  // of each buffer
  int64_t count = 1;
  int64_t alignment = buffer_alignment;

  int64_t stride() const { return round_up(bytes, alignment); }
  bool operator==(const Buffer&) const = default;
};

// Lays out a rank's buffers in the arenas, and totals their sizes by name. It allocates nothing itself: `ballast plan`
// prints the list, and the trainer allocates what it lists.
class BufferList {
 public:
  struct Line {
    std::string_view name;
    Place place;
    int64_t bytes;
  };

  // Reserves `count` buffers of `bytes` each. `name` isn't copied, so pass a string literal. Buffers with the same name
  // and place are totalled in one Line.
  Buffer add(std::string_view name, Place place, int64_t bytes, int64_t count = 1) {
    return append(name, {place, 0, bytes, count, place == Place::disk ? page_bytes : buffer_alignment});
  }

  // Reserves pinned memory that is aligned to pages, so that a disk can read and write it directly.
  Buffer add_pages(std::string_view name, int64_t bytes, int64_t count = 1) {
    return append(name, {Place::pinned, 0, bytes, count, page_bytes});
  }

  // Counts memory that a library takes for itself. Such memory adds to total_bytes, but not to arena_bytes.
  void allow(std::string_view name, Place place, int64_t bytes) {
    if (bytes == 0) return;
    totals_[static_cast<size_t>(place)] += bytes;
    const auto line =
        std::ranges::find_if(lines_, [&](const Line& it) { return it.place == place && it.name == name; });
    if (line == lines_.end()) {
      lines_.push_back({name, place, bytes});
    } else {
      line->bytes += bytes;
    }
  }

  const std::vector<Line>& lines() const { return lines_; }
  int64_t arena_bytes(Place place) const { return arenas_[static_cast<size_t>(place)]; }
  int64_t total_bytes(Place place) const { return totals_[static_cast<size_t>(place)]; }

 private:
  Buffer append(std::string_view name, Buffer buffer) {
    int64_t& used = arenas_[static_cast<size_t>(buffer.place)];
    if (buffer.count == 0) buffer.bytes = 0;
    buffer.offset = buffer.bytes > 0 ? round_up(used, buffer.alignment) : used;
    const int64_t end = buffer.offset + buffer.stride() * buffer.count;
    allow(name, buffer.place, end - std::exchange(used, end));
    return buffer;
  }

  std::vector<Line> lines_;
  std::array<int64_t, all_places.size()> arenas_{};
  std::array<int64_t, all_places.size()> totals_{};
};

}  // namespace ballast
