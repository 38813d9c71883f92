#include "io/config/scalars.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>

namespace ballast::config {
namespace {

using Kind = Value::Kind;

constexpr double largest_exact_integer = 0x1p53;

// Drops the plus sign and the underscores that Python allows.
std::string bare_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  std::string digits(text);
  std::erase(digits, '_');
  return digits;
}

template <typename Number>
std::optional<Number> parse_whole(const std::string& text) {
  Number number{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return number;
}

// G is binary, as it is for Slurm; GB is decimal.
std::optional<double> bytes_in_unit(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "i" || rest == "ib")) {
    return std::nullopt;
  }
  return std::pow(rest == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
}

bool needs_no_quotes(std::string_view text) {
  const auto ordinary = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '/' || c == '.' || c == '-';
  };
  return !text.empty() && (std::isalpha(static_cast<unsigned char>(text.front())) != 0 || text.front() == '/') &&
         std::ranges::all_of(text, ordinary) && !truth_of(text) && lower_case(text) != "null";
}

}  // namespace

void reject(const Value& value, std::string_view expected) {
  std::string found = value.is(Kind::list) ? "a list" : "a mapping";
  if (value.is(Kind::scalar)) found = fmt::format("`{:.60}`", value.text);
  if (value.is(Kind::null)) found = "an empty item";
  throw BadValue(fmt::format("cannot be {}. Use {}.", found, expected));
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(words.back().size() + 1, text.size()));
  }
  return words;
}

bool is_one_of(const Value& value, std::string_view words) {
  if (!value.is(Kind::scalar)) return false;
  return std::ranges::any_of(words_of(words), [&](std::string_view word) {
    if (const auto truth = truth_of(word)) return truth == truth_of(value.text);
    if (const auto number = number_of(word)) return number == number_of(value.text);
    return lower_case(word) == lower_case(value.text);
  });
}

std::optional<bool> truth_of(std::string_view text) {
  const std::string word = lower_case(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::optional<double> number_of(std::string_view text) {
  const auto number = parse_whole<double>(bare_number(text));
  return number && std::isfinite(*number) ? number : std::nullopt;
}

bool read_flag(const Value& value) {
  if (!is_one_of(value, "true false 1 0")) reject(value, "true or false");
  return is_one_of(value, "true 1");
}

int64_t read_integer(const Value& value, int64_t lowest, int64_t highest) {
  const std::string digits = bare_number(value.text);
  auto integer = parse_whole<int64_t>(digits);
  if (integer > 7 && digits.starts_with('0'))
    reject(value, "a number without the leading 0, which YAML takes for octal");
  const auto number = number_of(value.text);
  if (!integer && number && *number == std::floor(*number) && std::abs(*number) <= largest_exact_integer) {
    integer = static_cast<int64_t>(*number);
  }
  if (!integer || *integer < lowest) reject(value, fmt::format("a whole number of at least {}", lowest));
  if (*integer > highest) reject(value, fmt::format("a whole number of at most {}", highest));
  return *integer;
}

int64_t read_size(const Value& value) {
  std::string text = lower_case(value.text);
  const size_t unit_start = text.find_last_of("0123456789.") + 1;
  std::string unit = text.substr(unit_start);
  std::erase(unit, ' ');
  text.resize(unit_start);
  const double bytes = number_of(text).value_or(0) * bytes_in_unit(unit).value_or(0);
  const double lowest = unit.empty() ? 4096 : 1;  // a small bare number was meant as gigabytes
  if (bytes < lowest || bytes > largest_exact_integer) reject(value, "a size with its unit, such as 23GiB or 24GB");
  return std::llround(bytes);
}

std::string read_string(const Value& value) {
  if (!value.is(Kind::scalar)) reject(value, "a single piece of text");
  return value.text;
}

std::string read_path(const Value& value) {
  std::string path = read_string(value);
  if (!path.starts_with('~')) return path;
  const char* home = std::getenv("HOME");
  if (home == nullptr || (path.size() > 1 && path[1] != '/')) reject(value, "the full path in place of the ~");
  return home + path.substr(1);
}

std::string read_input_path(const Value& value, bool folder_only) {
  std::string path = read_path(value);
  for (const fs::path& candidate : {fs::absolute(path), value.place.origin->folder / path}) {
    std::error_code error;
    if (!(folder_only ? fs::is_directory(candidate, error) : fs::exists(candidate, error))) continue;
    // Links keep their names, which may say what a file is; but ".." after a link leads elsewhere than it seems to.
    const fs::path tidy = candidate.lexically_normal();
    return text_of(fs::equivalent(tidy, candidate, error) ? tidy : candidate);
  }
  return path;
}

std::string write_number(double number) {
  std::string text = fmt::format("{}", number);
  const size_t exponent = text.find('e');
  // Without a point, PyYAML takes 1e-08 for text.
  if (exponent != std::string::npos && text.find('.') == std::string::npos) text.insert(exponent, ".0");
  return text;
}

std::string write_size(int64_t bytes) {
  constexpr std::array units = {"B", "KiB", "MiB", "GiB"};
  size_t unit = 0;
  for (; unit + 1 < units.size() && bytes % 1024 == 0; ++unit) bytes /= 1024;
  return fmt::format("{}{}", bytes, units[unit]);
}

std::string write_string(std::string_view text) {
  if (needs_no_quotes(text)) return std::string(text);
  std::string quoted = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '\n') {
      quoted += "\\n";
    } else if (byte < 0x20 || byte == 0x7f) {
      quoted += fmt::format("\\x{:02x}", byte);
    } else {
      if (c == '"' || c == '\\') quoted += '\\';
      quoted += c;
    }
  }
  return quoted + '"';
}

}  // namespace ballast::config
