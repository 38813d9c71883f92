#include "io/data/slice.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "io/error.h"

namespace ballast {
namespace {

[[noreturn]] void refuse(std::string_view text) {
  throw InputError("`split: {:.60}` isn't understood. Write it like train, train[:20%], train[100:200] or train+test.",
                   text);
}

std::optional<int64_t> parse_bound(std::string bound, bool is_percent, std::string_view whole) {
  if (bound.empty()) return std::nullopt;
  if (bound.ends_with('%') != is_percent) refuse(whole);
  if (is_percent) bound.pop_back();
  std::erase(bound, '_');
  int64_t value = 0;
  const auto [end, error] = std::from_chars(bound.data(), bound.data() + bound.size(), value);
  if (error != std::errc() || *end != '\0' || (is_percent && (value < -100 || value > 100))) refuse(whole);
  return value;
}

Slice parse_slice(std::string text, std::string_view whole) {
  std::erase(text, ' ');
  const size_t open = text.find('[');
  Slice slice{.split = text.substr(0, open), .is_percent = text.find('%') != std::string::npos};
  if (slice.split.empty()) refuse(whole);
  if (open == std::string::npos) return slice;
  const size_t colon = text.find(':', open);
  if (colon == std::string::npos || !text.ends_with(']')) refuse(whole);
  slice.from = parse_bound(text.substr(open + 1, colon - open - 1), slice.is_percent, whole);
  slice.to = parse_bound(text.substr(colon + 1, text.size() - colon - 2), slice.is_percent, whole);
  return slice;
}

}  // namespace

RecordRange Slice::range(int64_t count) const {
  const auto place = [&](int64_t bound) {
    // Halves go to the even number, as with Python's round.
    if (is_percent) bound = std::llrint(static_cast<double>(bound * count) / 100);
    return std::clamp<int64_t>(bound < 0 ? count + bound : bound, 0, count);
  };
  return {from ? place(*from) : 0, to ? place(*to) : count};
}

std::vector<Slice> parse_slices(std::string_view text) {
  std::vector<Slice> slices;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find('+', start), text.size());
    slices.push_back(parse_slice(std::string(text.substr(start, end - start)), text));
    start = end + 1;
  }
  return slices;
}

}  // namespace ballast
