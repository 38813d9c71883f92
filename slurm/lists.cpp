#include "slurm/lists.h"

#include <algorithm>
#include <charconv>

#include "io/error.h"

namespace ballast::slurm {
namespace {

constexpr size_t longest_name = 255;

// At each separator that is outside brackets.
std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  size_t start = 0;
  bool in_brackets = false;
  for (size_t at = 0; at <= text.size(); ++at) {
    if (at == text.size() || (text[at] == separator && !in_brackets)) {
      parts.push_back(text.substr(start, at - start));
      start = at + 1;
    } else if (text[at] == '[' || text[at] == ']') {
      in_brackets = text[at] == '[';
    }
  }
  return parts;
}

std::optional<uint64_t> number_in(std::string_view digits) {
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  const bool is_number = error == std::errc() && digits.size() <= 18 && end == std::to_address(digits.end());
  return is_number ? std::optional(number) : std::nullopt;
}

struct Source {
  [[noreturn]] void refuse() const { throw InputError("{}: {:.80?} isn't a list like {}.", origin, list, example); }
  void check_length(uint64_t length) const {
    if (length > longest_list)
      throw InputError("{}: {:.80?} is past the limit of {} nodes. Check its numbers.", origin, list, longest_list);
  }

  std::string_view list;
  std::string_view origin;
  std::string_view example;
};

// What stands between two brackets. The first number of a range gives the width of all.
std::vector<std::string> expand_ranges(std::string_view ranges, const Source& source) {
  std::vector<std::string> numbers;
  for (const std::string_view range : split(ranges, ',')) {
    const std::vector<std::string_view> ends = split(range, '-');
    const std::optional<uint64_t> first = number_in(ends.front());
    const std::optional<uint64_t> last = number_in(ends.back());
    if (ends.size() > 2 || !first || !last || *last < *first) source.refuse();
    source.check_length(numbers.size() + *last - *first + 1);
    for (uint64_t number = *first; number <= *last; ++number)
      numbers.push_back(fmt::format("{:0{}}", number, ends.front().size()));
  }
  return numbers;
}

std::vector<std::string> expand_pattern(std::string_view pattern, const Source& source) {
  std::vector<std::string> names{""};
  while (!pattern.empty()) {
    const size_t open = pattern.find('[');
    const size_t close = pattern.find(']');
    if (close < open || (open != close && close == std::string_view::npos)) source.refuse();
    const bool has_range = open != close;
    const std::vector<std::string> numbers =
        has_range ? expand_ranges(pattern.substr(open + 1, close - open - 1), source) : std::vector<std::string>(1);
    source.check_length(names.size() * numbers.size());
    if (names.back().size() + pattern.substr(0, open).size() > longest_name) source.refuse();
    std::vector<std::string> longer;
    for (const std::string& name : names)
      for (const std::string& number : numbers)
        longer.push_back(fmt::format("{}{}{}", name, pattern.substr(0, open), number));
    names = std::move(longer);
    pattern.remove_prefix(has_range ? close + 1 : pattern.size());
  }
  return names;
}

}  // namespace

std::vector<std::string> expand_hosts(std::string_view list, std::string_view origin) {
  const Source source{list, origin, "node1,gpu[01-04]"};
  std::vector<std::string> hosts;
  for (const std::string_view pattern : split(list, ',')) {
    if (pattern.empty()) continue;
    for (std::string& name : expand_pattern(pattern, source)) hosts.push_back(std::move(name));
    source.check_length(hosts.size());
  }
  return hosts;
}

std::vector<int> expand_counts(std::string_view list, std::string_view origin) {
  const Source source{list, origin, "2(x3),1"};
  std::vector<int> counts;
  if (list.empty()) return counts;
  for (const std::string_view item : split(list, ',')) {
    const size_t times = item.ends_with(')') ? item.find("(x") : std::string_view::npos;
    const std::optional<uint64_t> count = number_in(item.substr(0, times));
    const std::optional<uint64_t> repeats =
        times == std::string_view::npos ? 1 : number_in(item.substr(times + 2, item.size() - times - 3));
    if (!count || *count > longest_list || !repeats) source.refuse();
    source.check_length(counts.size() + *repeats);
    counts.insert(counts.end(), *repeats, static_cast<int>(*count));
  }
  return counts;
}

std::string compress_counts(const std::vector<int>& counts) {
  std::string list;
  for (auto first = counts.begin(); first != counts.end();) {
    const auto end = std::find_if(first, counts.end(), [&](int count) { return count != *first; });
    list += fmt::format("{}{}", list.empty() ? "" : ",", *first);
    if (end - first > 1) list += fmt::format("(x{})", end - first);
    first = end;
  }
  return list;
}

std::optional<double> seconds_in(std::string_view time) {
  const std::vector<std::string_view> halves = split(time, '-');
  const std::vector<std::string_view> parts = split(halves.back(), ':');
  const bool has_days = halves.size() == 2;
  const std::optional<uint64_t> days = has_days ? number_in(halves.front()) : 0;
  if (halves.size() > 2 || parts.size() > 3 || !days) return {};
  double seconds = 86400 * static_cast<double>(*days);
  double unit = has_days || parts.size() == 3 ? 3600 : 60;
  for (const std::string_view part : parts) {
    const std::optional<uint64_t> number = number_in(part);
    if (!number) return {};
    seconds += unit * static_cast<double>(*number);
    unit /= 60;
  }
  return seconds;
}

}  // namespace ballast::slurm
