#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

struct RecordRange {
  int64_t begin = 0;
  int64_t end = std::numeric_limits<int64_t>::max();
};

// A split or a part of one, in the notation of the `datasets` library: train, train[:20%], train[100:-100].
struct Slice {
  std::string split;
  std::optional<int64_t> from;
  std::optional<int64_t> to;
  bool is_percent = false;

  bool needs_count() const { return is_percent || from.value_or(0) < 0 || to.value_or(0) < 0; }
  RecordRange range(int64_t count = RecordRange().end) const;
};

// One, or several joined by `+`.
std::vector<Slice> parse_slices(std::string_view text);

}  // namespace ballast
