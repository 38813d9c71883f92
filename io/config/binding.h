#pragma once

#include <functional>
#include <initializer_list>
#include <limits>

#include "io/config/scalars.h"

// How the config's keys are read from YAML and written back. A Codec converts values of one type. A Binding ties a key
// to the member that holds its value. The binding refers to that member, and must not outlive it.
namespace ballast::config {

struct Binding {
  std::function<void(const Value&)> read;  // throws BadValue
  std::function<std::string()> write;      // YAML on one line; empty if unset
  std::string form;                        // describes the values allowed, for docs/config.md
};

// How values of one type are read and written.
template <typename T>
struct Codec {
  std::function<T(const Value&)> read;
  std::function<std::string(const T&)> write;
  std::string form;
};

template <typename T, typename Member>
Binding held_in(Member& member, const Codec<T>& codec) {
  return {[&member, read = codec.read](const Value& value) { member = read(value); },
          [&member, write = codec.write] { return write(member); }, codec.form};
}

// For an optional member. An empty one is written as `word`, such as "auto", and `word` reads as empty. Without a
// `word`, an empty member is left unset.
template <typename T>
Binding held_in(std::optional<T>& member, const Codec<T>& codec, std::string_view word = "") {
  const auto read = [&member, word, read_value = codec.read](const Value& value) {
    try {
      member = is_one_of(value, word) ? std::nullopt : std::optional(read_value(value));
    } catch (const BadValue& error) {
      if (word.empty()) throw;
      throw BadValue(std::string(error.what()) + " It may also be " + std::string(word) + ".");
    }
  };
  return {read, [&member, word, write = codec.write] { return member ? write(*member) : std::string(word); },
          word.empty() ? codec.form : std::string(word) + ", " + codec.form};
}

// For a list. A single value reads as a list of one. An empty list is written as `when_empty`, and if that is "auto",
// then "auto" also reads as an empty list.
template <typename T>
Binding listed_in(std::vector<T>& member, const Codec<T>& codec, std::string_view when_empty) {
  const auto read = [&member, when_empty, read_item = codec.read](const Value& value) {
    member.clear();
    if (value.is(Value::Kind::list)) {
      for (const Value& item : value.items) member.push_back(read_item(item));
    } else if (when_empty != "auto" || !is_one_of(value, "auto")) {
      member.push_back(read_item(value));
    }
  };
  const auto write = [&member, when_empty, write_item = codec.write] {
    std::string text;
    for (const T& item : member) text += (text.empty() ? "[" : ", ") + write_item(item);
    return member.empty() ? std::string(when_empty) : text + "]";
  };
  return {read, write, (when_empty == "auto" ? "auto, " : "") + codec.form + ", or a list"};
}

// Whether a value asks for nothing: it is one of the space-separated `words`, holds nothing but nulls, or is a mapping
// with `enabled: false`.
bool is_neutral(const Value& value, std::string_view words = "false");

// Makes the binding ignore a neutral value, so that the setting stays unset. It is for keys that existing configs may
// carry with such a value.
Binding or_neutral(Binding binding, std::string_view words = "false");

// A flag that is written only when it is true. A run whose checkpoint doesn't record the key can then still resume,
// since its settings match.
Binding new_flag(bool& member);

// The numbers that a key allows, including both ends. `words` describes them in messages.
struct Range {
  double lowest;
  double highest;
  std::string_view words;
};

constexpr Range positive{std::numeric_limits<double>::min(), 1e9, "above 0"};
constexpr Range not_negative{0, 1e30, "of at least 0"};
constexpr Range share{0, 1, "from 0 to 1"};
constexpr Range below_one{0, 1 - 1e-12, "from 0 to below 1"};

Codec<bool> flag();
Codec<int64_t> integer(int64_t lowest, int64_t highest = 1'000'000'000);
Codec<double> number(Range range);
Codec<double> count_or_share();  // a whole number, or a fraction below 1
Codec<int64_t> size();           // such as 23GiB, and held in bytes
Codec<int64_t> link_rate();      // written in Gbit or Mbit a second, and held in bytes a second
Codec<std::string> text();
Codec<std::string> output_path();
Codec<std::string> input_path();
Codec<std::string> data_path();  // a path, a glob pattern, or a name on the Hugging Face hub
Codec<std::string> folder_or_hub_name();
Codec<std::string> template_or_its_file();
Codec<std::string> free_mapping();  // any mapping, held as the text of a JSON object, or empty

// Reads one of the options, as its index. Each option is a list of space-separated spellings, of which the first is the
// one written.
Codec<int> choice_by_index(std::initializer_list<std::string_view> options);

// The options are in the order of the enumeration's values.
template <typename Enum>
Codec<Enum> choice(std::initializer_list<std::string_view> options) {
  const Codec<int> index = choice_by_index(options);
  return {[read = index.read](const Value& value) { return static_cast<Enum>(read(value)); },
          [write = index.write](Enum option) { return write(static_cast<int>(option)); }, index.form};
}

}  // namespace ballast::config
