// The methods of Python's strings, lists and dicts.
#include "io/jinja/builtins.h"
#include "io/jinja/operators.h"
#include "io/jinja/printing.h"
#include "io/jinja/text.h"

namespace ballast::jinja {
namespace {

constexpr size_t npos = std::string_view::npos;
enum class Side { left, right, both };

// The text, paid for as one quick pass over it.
std::string_view scanned(const Call& call) {
  const std::string_view self = to_text(call.context, call.self);
  call.context.scan(self.size());
  return self;
}

// The text, paid for character by character.
std::string_view decoded(const Call& call) {
  const std::string_view self = to_text(call.context, call.self);
  call.context.spend(self.size());
  return self;
}

size_t find_last(Context& context, std::string_view all, std::string_view wanted) {
  const size_t found = all.rfind(wanted);
  context.scan(all.size() - (found == npos ? 0 : found));
  return found;
}

// Searching backwards can compare all that is wanted at every place, so that is paid for beforehand.
std::string_view wanted_from(const Call& call, Side side) {
  const std::string_view wanted = call[0].as_string();
  if (side == Side::right) call.context.scan(call.self.text().size() * (wanted.size() / 32));
  return wanted;
}

std::string_view separator_from(const Call& call, Side side) {
  if (call[0].as_string().empty()) fail("the separator is empty");
  return wanted_from(call, side);
}

size_t limit_from(Value count) { return count.given() && count.as_integer() >= 0 ? count.bits() : npos; }

template <Side side>
Value stripped(const Call& call) {
  std::string_view rest = to_text(call.context, call.self);
  const std::string_view unwanted = call[0].given() ? call[0].as_string() : "";
  const auto goes = [&](std::string_view character) {
    call.context.spend(1);
    if (character.empty()) return false;
    if (!call[0].given()) return text::is_space(text::take(character));
    call.context.scan(unwanted.size());
    return unwanted.find(character) != npos;
  };
  while (side != Side::right && goes(text::first_character(rest)))
    rest.remove_prefix(text::first_character(rest).size());
  while (side != Side::left && goes(text::last_character(rest))) rest.remove_suffix(text::last_character(rest).size());
  return Value::string(rest, call.self.is_markup());
}

std::string_view take_word(std::string_view& rest, Side side) {
  const std::string_view all = rest;
  while (!rest.empty()) {
    std::string_view character = side == Side::left ? text::first_character(rest) : text::last_character(rest);
    const size_t size = character.size();
    if (text::is_space(text::take(character))) break;
    rest = rest.substr(side == Side::left ? size : 0, rest.size() - size);
  }
  return all.substr(side == Side::left ? 0 : rest.size(), all.size() - rest.size());
}

void split_words(const Call& call, Side side, Builder<Value>& parts) {
  const auto strip = side == Side::left ? text::strip_left : text::strip_right;
  const size_t limit = limit_from(call[1]);
  for (std::string_view rest = strip(decoded(call)); !rest.empty(); rest = strip(rest)) {
    parts.add(Value::string(parts.size() == limit ? std::exchange(rest, {}) : take_word(rest, side)));
  }
}

void split_at_separator(const Call& call, Side side, Builder<Value>& parts) {
  const std::string_view separator = separator_from(call, side);
  std::string_view rest = scanned(call);
  for (const size_t limit = limit_from(call[1]); parts.size() < limit;) {
    const size_t at = side == Side::left ? text::find(rest, separator) : find_last(call.context, rest, separator);
    if (at == npos) break;
    std::string_view part = rest.substr(0, at);
    rest.remove_prefix(at + separator.size());
    if (side == Side::right) std::swap(part, rest);
    parts.add(Value::string(part));
  }
  parts.add(Value::string(rest));
}

template <Side side>
Value split(const Call& call) {
  Builder<Value> parts(call.context);
  (call[0].given() ? split_at_separator : split_words)(call, side, parts);
  if (side == Side::right) std::ranges::reverse(parts.all());
  return Value::list(parts.all());
}

template <Side side>
Value partition(const Call& call) {
  const std::string_view all = scanned(call);
  const std::string_view separator = separator_from(call, side);
  const size_t at = side == Side::left ? text::find(all, separator) : find_last(call.context, all, separator);
  const Value empty = Value::string("");
  if (at != npos) {
    return call.context.tuple(
        {Value::string(all.substr(0, at)), call[0], Value::string(all.substr(at + separator.size()))});
  }
  return side == Side::left ? call.context.tuple({call.self, empty, empty})
                            : call.context.tuple({empty, empty, call.self});
}

// The part that a method's `start` and `end` select; absent if it starts past the end.
Value window(const Call& call) {
  if (!call[1].given() && !call[2].given()) return call.self;
  if (call[1].given() && call[1].as_integer() > static_cast<int64_t>(length(call.context, call.self))) return {};
  return slice(call.context, call.self, call[1], call[2], {});
}

template <Side side>
Value has_affix(const Call& call) {
  const Value part = window(call);
  const Value wanted = call[0];
  const Items affixes = wanted.is(Kind::tuple) ? wanted.items() : Items(&wanted, 1);
  for (const Value affix : affixes) {
    call.context.spend(1 + affix.as_string().size() / 32);
    if (!part.given()) continue;
    if (side == Side::left ? part.text().starts_with(affix.text()) : part.text().ends_with(affix.text())) {
      return Value::boolean(true);
    }
  }
  return Value::boolean(false);
}

template <Side side>
Value without_affix(const Call& call) {
  const std::string_view all = scanned(call);
  const size_t size = call[0].as_string().size();
  if (!has_affix<side>(call).truthy()) return call.self;
  return Value::string(all.substr(side == Side::left ? size : 0, all.size() - size));
}

template <Side side, bool required>
Value position(const Call& call) {
  const std::string_view all = scanned(call);
  const std::string_view wanted = wanted_from(call, side);
  size_t at = npos;
  const Value part = window(call);
  if (part.given())
    at = side == Side::left ? text::find(part.text(), wanted) : find_last(call.context, part.text(), wanted);
  if (at != npos) return Value::count(text::length(all.substr(0, part.text().data() - all.data() + at)));
  if (required) fail("the substring isn't found");
  return Value::integer(-1);
}

Value count_text(const Call& call) {
  const std::string_view wanted = call[0].as_string();
  const Value part = window(call);
  if (!part.given()) return Value::integer(0);
  if (wanted.empty()) return Value::count(length(call.context, part) + 1);
  size_t count = 0;
  for (size_t at = 0; (at = text::find(part.text(), wanted, at)) != npos; at += wanted.size()) ++count;
  call.context.spend(count + part.text().size() / 32);
  return Value::count(count);
}

template <Side side>
Value padded(const Call& call) {
  const std::string_view all = scanned(call);
  const Value fill = call[1].otherwise(Value::string(" "));
  if (text::length(fill.as_string()) != 1) fail("the fill must be one character");
  const auto size = static_cast<int64_t>(text::length(all));
  const int64_t width = std::max(call[0].otherwise(Value::integer(80)).as_integer(), size);
  const int64_t padding = width - size;
  int64_t before = side == Side::left ? padding : 0;
  if (side == Side::both) before = padding / 2 + (padding % 2) * (width % 2);
  const auto run = [&](int64_t count) { return apply(call.context, Operator::multiply, fill, Value::integer(count)); };
  return join(call.context, std::array{run(before), Value::string(all), run(padding - before)}, "");
}

Value zero_filled(const Call& call) {
  const std::string_view all = call.self.text();
  const size_t sign = all.starts_with('-') || all.starts_with('+') ? 1 : 0;
  const Value width = apply(call.context, Operator::subtract, call[0], Value::count(sign));
  const Call digits{call.context, Value::string(all.substr(sign)), call.arguments, {width, Value::string("0")}};
  return Value::string(call.context.joined(all.substr(0, sign), padded<Side::left>(digits).text()));
}

template <text::Case wanted>
Value cased(const Call& call) {
  return call.context.string(text::in_case(decoded(call), wanted), call.self.is_markup());
}

template <bool (*test)(char32_t), bool if_empty = false>
Value all_are(const Call& call) {
  std::string_view rest = decoded(call);
  if (rest.empty()) return Value::boolean(if_empty);
  while (!rest.empty()) {
    if (!test(text::take(rest))) return Value::boolean(false);
  }
  return Value::boolean(true);
}

Value has_only_case(const Call& call, bool (*wanted)(char32_t), bool (*unwanted)(char32_t)) {
  bool found = false;
  for (std::string_view rest = decoded(call); !rest.empty();) {
    const char32_t code = text::take(rest);
    if (unwanted(code)) return Value::boolean(false);
    found |= wanted(code);
  }
  return Value::boolean(found);
}

bool is_ascii(char32_t code) { return code < 0x80; }

bool is_digit(char32_t code) {
  return text::is_decimal(code) || std::u32string_view(U"⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉①②③④⑤⑥⑦⑧⑨").find(code) != npos;
}

Value join_strings(const Call& call) {
  const Items items = iterate(call.context, call[0]);
  for (const Value item : items) item.as_string();
  return join(call.context, items, call.self.text());
}

Value replace_strings(const Call& call) {
  call[0].as_string();
  call[1].as_string();
  return strings::replace(call);
}

// One without a function is Python's but not implemented: it is defined, and calling it is an error.
constexpr auto string_methods = std::to_array<Builtin>({
    {"strip", "chars?", stripped<Side::both>},
    {"lstrip", "chars?", stripped<Side::left>},
    {"rstrip", "chars?", stripped<Side::right>},
    {"split", "sep? maxsplit?", split<Side::left>},
    {"rsplit", "sep? maxsplit?", split<Side::right>},
    {"startswith", "prefix start? end?", has_affix<Side::left>},
    {"endswith", "suffix start? end?", has_affix<Side::right>},
    {"replace", "old new count?", replace_strings},
    {"removeprefix", "prefix", without_affix<Side::left>},
    {"removesuffix", "suffix", without_affix<Side::right>},
    {"partition", "sep", partition<Side::left>},
    {"rpartition", "sep", partition<Side::right>},
    {"splitlines", "keepends?",
     [](const Call& call) { return Value::list(strings::lines(call.context, call.self.text(), call[0].truthy())); }},
    {"find", "sub start? end?", position<Side::left, false>},
    {"rfind", "sub start? end?", position<Side::right, false>},
    {"index", "sub start? end?", position<Side::left, true>},
    {"rindex", "sub start? end?", position<Side::right, true>},
    {"count", "sub start? end?", count_text},
    {"join", "iterable", join_strings},
    {"format", "*", [](const Call& call) { return brace_format(call.context, call.self.text(), call.arguments); }},
    {"lower", "", strings::lower},
    {"upper", "", strings::upper},
    {"capitalize", "", strings::capitalize},
    {"title", "", cased<text::Case::title>},
    {"center", "width fillchar?", padded<Side::both>},
    {"ljust", "width fillchar?", padded<Side::right>},
    {"rjust", "width fillchar?", padded<Side::left>},
    {"zfill", "width", zero_filled},
    {"isalnum", "", all_are<text::is_alphanumeric>},
    {"isalpha", "", all_are<text::is_letter>},
    {"isascii", "", all_are<is_ascii, true>},
    {"isdecimal", "", all_are<text::is_decimal>},
    {"isdigit", "", all_are<is_digit>},
    {"isprintable", "", all_are<text::is_printable, true>},
    {"isspace", "", all_are<text::is_space>},
    {"islower", "", strings::is_lower},
    {"isupper", "", strings::is_upper},
    {"casefold"},
    {"encode"},
    {"expandtabs"},
    {"format_map"},
    {"isidentifier"},
    {"isnumeric"},
    {"istitle"},
    {"maketrans"},
    {"swapcase"},
    {"translate"},
});

Value count_items(const Call& call) {
  return Value::integer(
      std::ranges::count_if(call.self.items(), [&](Value item) { return equal(call.context, item, call[0]); }));
}

Value index_of_item(const Call& call) {
  const Value part = window(call);
  for (const Value& item : part.given() ? part.items() : Items()) {
    if (equal(call.context, item, call[0])) return Value::integer(&item - call.self.items().data());
  }
  fail("the item isn't in the list");
}

Value get(const Call& call) {
  const Entry* entry = find_entry(call.context, call.self.entries(), call[0]);
  return entry != nullptr ? entry->value : call[1].otherwise(Value::none());
}

template <Kind kind>
Value view(const Call& call) {
  return dict_view(call.context, call.self, kind);
}

Value itself(const Call& call) { return call.self; }  // nothing can change, so a copy is the same

constexpr auto list_methods = std::to_array<Builtin>({
    {"count", "value", count_items},
    {"index", "value start? stop?", index_of_item},
    {"copy", "", itself},
});

constexpr auto dict_methods = std::to_array<Builtin>({
    {"get", "key default?", get},
    {"items", "", view<Kind::dict_items>},
    {"keys", "", view<Kind::dict_keys>},
    {"values", "", view<Kind::dict_values>},
    {"copy", "", itself},
    {"fromkeys"},
});

}  // namespace

Value find_method(Context& context, Value self, std::string_view name) {
  const Builtin* method = nullptr;
  if (self.is(Kind::dict)) {
    // The sandbox hides the methods that change a dict, and with them any key of the same name.
    if (name == "pop" || name == "update" || name == "clear" || name == "popitem" || name == "setdefault") {
      return Value::undefined(name);
    }
    method = find_builtin(dict_methods, name);
  } else if (self.is(Kind::string)) {
    method = find_builtin(string_methods, name);
  } else if (self.is_sequence()) {
    method = find_builtin(list_methods, name);
  }
  return method != nullptr ? as_function(context, *method, self) : Value();
}

namespace strings {

Value strip(const Call& call) { return stripped<Side::both>(call); }
Value center(const Call& call) { return padded<Side::both>(call); }
Value lower(const Call& call) { return cased<text::Case::lower>(call); }
Value upper(const Call& call) { return cased<text::Case::upper>(call); }
Value capitalize(const Call& call) { return cased<text::Case::capitalized>(call); }
Value is_lower(const Call& call) { return has_only_case(call, text::is_lower, text::is_upper); }
Value is_upper(const Call& call) { return has_only_case(call, text::is_upper, text::is_lower); }

Value replace(const Call& call) {
  const std::string_view all = scanned(call);
  const std::string_view old = to_text(call.context, call[0]);
  const std::string_view replacement = to_text(call.context, call[1]);
  std::string out;
  size_t copied = 0;
  for (size_t left = limit_from(call[2]), at = 0; left > 0 && (at = text::find(all, old, at)) != npos; --left) {
    call.context.spend(1);
    out += all.substr(copied, at - copied);
    append(out, replacement);
    copied = at + old.size();
    at += old.empty() ? std::max<size_t>(text::first_character(all.substr(at)).size(), 1) : old.size();
  }
  if (out.empty()) return Value::string(all.substr(copied));
  return call.context.string(out.append(all.substr(copied)));
}

Items lines(Context& context, std::string_view rest, bool keep_ends) {
  context.spend(rest.size());
  Builder<Value> found(context);
  while (!rest.empty()) {
    const std::string_view line = rest;
    size_t size = 0;
    while (!rest.empty() && !text::is_line_break(text::take(rest))) size = line.size() - rest.size();
    if (line.substr(size).starts_with("\r\n") && !rest.empty()) rest.remove_prefix(1);
    found.add(Value::string(line.substr(0, keep_ends ? line.size() - rest.size() : size)));
  }
  return found.all();
}

}  // namespace strings
}  // namespace ballast::jinja
