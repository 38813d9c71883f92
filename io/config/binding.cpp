#include "io/config/binding.h"

#include <glob.h>

#include <algorithm>
#include <cmath>

#include "io/error.h"

namespace ballast::config {
namespace {

constexpr int64_t max_template_bytes = int64_t{1} << 20;

Codec<std::string> textual(std::function<std::string(const Value&)> read, std::string form) {
  return {std::move(read), [](const std::string& value) { return value.empty() ? "" : write_string(value); },
          std::move(form)};
}

bool is_template(std::string_view source) {
  return source.find("{{") != std::string_view::npos || source.find("{%") != std::string_view::npos;
}

std::string read_template(const Value& value) {
  if (is_template(read_string(value))) return value.text;
  const std::string path = read_input_path(value, false);
  std::error_code missing;
  if (!fs::exists(path, missing)) reject(value, "a Jinja template, or the path of a file that exists and holds one");
  try {
    std::string source = read_text(path, max_template_bytes);
    if (!is_template(source)) reject(value, "a file that holds a Jinja template");
    for (size_t at = source.find("\r\n"); at != std::string::npos; at = source.find("\r\n", at)) source.erase(at, 1);
    return source;
  } catch (const InputError& error) {
    throw BadValue(error.what());
  }
}

}  // namespace

bool is_neutral(const Value& value, std::string_view words) {
  if (value.is(Value::Kind::scalar)) return is_one_of(value, words);
  if (std::ranges::any_of(value.items,
                          [](const Value& item) { return item.key == "enabled" && is_one_of(item, "false"); }))
    return true;
  return std::ranges::all_of(value.items, [](const Value& item) { return item.is(Value::Kind::null); });
}

Binding or_neutral(Binding binding, std::string_view words) {
  binding.read = [read = binding.read, words](const Value& value) {
    if (!is_neutral(value, words)) read(value);
  };
  return binding;
}

Binding new_flag(bool& member) {
  Binding binding = held_in(member, flag());
  binding.write = [&member] { return member ? "true" : ""; };
  return or_neutral(binding);
}

Codec<bool> flag() {
  return {read_flag, [](bool value) { return value ? "true" : "false"; }, "true, false"};
}

Codec<int64_t> integer(int64_t lowest, int64_t highest) {
  return {[=](const Value& value) { return read_integer(value, lowest, highest); },
          [](int64_t value) { return std::to_string(value); }, "whole number"};
}

Codec<double> number(Range range) {
  const auto read = [range](const Value& value) {
    const auto found = number_of(value.text);
    if (!found || *found < range.lowest || *found > range.highest) {
      reject(value, fmt::format("a number {}", range.words));
    }
    return *found;
  };
  return {read, write_number, fmt::format("number {}", range.words)};
}

Codec<double> count_or_share() {
  const auto read = [](const Value& value) {
    const double found = number_of(value.text).value_or(-1);
    if (found < 0 || found > 1e15 || (found > 1 && found != std::floor(found))) {
      reject(value, "a whole number, or a share between 0 and 1");
    }
    return found;
  };
  return {read, write_number, "whole number, or share below 1"};
}

Codec<int64_t> size() { return {read_size, write_size, "size"}; }

Codec<int64_t> link_rate() {
  constexpr double bytes_in_megabit = 125'000;
  const auto read = [](const Value& value) -> int64_t {
    const std::string text = lower_case(value.text);
    const size_t unit_start = text.find_last_of("0123456789.") + 1;
    std::string unit = text.substr(unit_start);
    std::erase(unit, ' ');
    if (unit.ends_with("/s")) unit.resize(unit.size() - 2);
    const bool is_giga = unit == "gbit" || unit == "gbps";
    const bool is_mega = unit == "mbit" || unit == "mbps";
    const double megabits = number_of(text.substr(0, unit_start)).value_or(0) * (is_giga ? 1000 : 1);
    if ((!is_giga && !is_mega) || megabits < 1 || megabits > 1e9) reject(value, "a rate in bits, such as 100Gbit");
    return std::llround(megabits * bytes_in_megabit);
  };
  const auto write = [](int64_t rate) { return fmt::format("{}Mbit", static_cast<double>(rate) / bytes_in_megabit); };
  return {read, write, "rate"};
}

Codec<std::string> text() { return textual(read_string, "name"); }
Codec<std::string> output_path() { return textual(read_path, "folder"); }
Codec<std::string> template_or_its_file() { return textual(read_template, "template or file"); }

Codec<std::string> input_path() {
  return textual([](const Value& value) { return read_input_path(value, false); }, "path");
}

Codec<std::string> data_path() {
  const auto read = [](const Value& value) {
    std::string path = read_input_path(value, false);
    if (fs::path(path).is_absolute() || path.find_first_of("*?[") == std::string::npos) return path;
    // A pattern is tried where a file would be, and stays in the first place where it matches.
    for (const fs::path& folder : {fs::current_path(), value.place.origin->folder}) {
      glob_t matches{};
      const bool is_found = glob((folder / path).c_str(), GLOB_NOSORT, nullptr, &matches) == 0;
      globfree(&matches);
      if (is_found) return text_of(folder / path);
    }
    return text_of(fs::absolute(path));
  };
  return textual(read, "path");
}

Codec<std::string> folder_or_hub_name() {
  return textual([](const Value& value) { return read_input_path(value, true); }, "folder or hub name");
}

Codec<int> choice_by_index(std::initializer_list<std::string_view> options) {
  const std::vector<std::string_view> spellings(options);
  std::vector<std::string> names;
  std::string form;
  for (const std::string_view option : spellings) {
    names.emplace_back(words_of(option).front());
    form += (form.empty() ? "" : ", ") + names.back();
  }
  const auto read = [spellings, form](const Value& value) {
    for (size_t index = 0; index < spellings.size(); ++index) {
      if (is_one_of(value, spellings[index])) return static_cast<int>(index);
    }
    reject(value, spellings.size() > 1 ? "one of " + form : form + ": no other is supported in this version");
  };
  return {read, [names](int index) { return write_string(names.at(index)); }, form};
}

}  // namespace ballast::config
