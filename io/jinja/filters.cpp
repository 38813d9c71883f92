// Jinja's filters, with transformers' tojson.
#include <charconv>
#include <cmath>

#include "io/jinja/builtins.h"
#include "io/jinja/operators.h"
#include "io/jinja/printing.h"
#include "io/jinja/text.h"

namespace ballast::jinja {
namespace {

std::string_view text_of(const Call& call) { return to_text(call.context, call.self); }

Items items_of(const Call& call) {
  const Items items = iterate(call.context, call.self);
  call.context.spend(items.size());
  return items;
}

// Follows a path such as "function.name" or "0".
Value follow(Context& context, Value item, Value path, Value fallback = {}) {
  if (!path.given()) return item;
  const auto step = [&](Value key) {
    item = subscript(context, item, key);
    if (item.is(Kind::undefined) && fallback.given()) item = fallback;
  };
  if (!path.is(Kind::string)) {
    step(path);
    return item;
  }
  context.spend(path.text().size() / 8);
  for (size_t at = 0; at <= path.text().size();) {
    const std::string_view part = path.text().substr(at, path.text().find('.', at) - at);
    uint32_t index = 0;
    const auto [end, error] = std::from_chars(part.data(), part.data() + part.size(), index);
    step(error == std::errc() && end == part.data() + part.size() ? Value::integer(index) : Value::string(part));
    at += part.size() + 1;
  }
  return item;
}

Items follow_all(const Call& call, Value path, Value fallback = {}) {
  const Items items = items_of(call);
  if (!path.given()) return items;
  Builder<Value> found(call.context, items.size());
  for (const Value item : items) found.add(follow(call.context, item, path, fallback));
  return found.all();
}

// Pairs each item with what it is compared by.
Entries keyed(const Call& call, Items items, Value case_sensitive, Value path) {
  Builder<Entry> pairs(call.context, items.size());
  for (const Value item : items) {
    Value key = follow(call.context, item, path);
    if (key.is(Kind::string) && !case_sensitive.truthy()) key = strings::lower({call.context, key, call.arguments});
    pairs.add({key, item});
  }
  return pairs.all();
}

Value values_of(const Call& call, Entries pairs) {
  return Value::list(dict_view(call.context, Value::dict(pairs), Kind::dict_values).items());
}

Value sort(const Call& call) {
  // Jinja's key is a list, with an item for each of the attributes. So equal items needn't have an order.
  const Items items = items_of(call);
  Builder<Entry> pairs(call.context, items.size());
  for (const Value item : items) pairs.add({Value::list({}, Kind::tuple), item});
  Items paths = Items(call.bound).subspan(2, 1);
  if (call[2].is(Kind::string)) {
    const Value comma = Value::string(",");
    paths = attribute(call.context, call[2], "split").as_object().call(call.context, {{&comma, 1}}).items();
  }
  for (const Value path : paths) {
    const Entries keys = keyed(call, items, call[1], path);
    for (size_t at = 0; at < keys.size(); ++at) {
      Value& key = pairs.all()[at].key;
      key = apply(call.context, Operator::add, key, call.context.tuple({keys[at].key}));
    }
  }
  return values_of(call, sorted_by_key(call.context, pairs.all(), call[0].truthy()));
}

Value dictsort(const Call& call) {
  const std::string_view by = call[1].otherwise(Value::string("key")).as_string();
  if (by != "key" && by != "value") fail("dictsort sorts by 'key' or by 'value'");
  const Items pairs = dict_view(call.context, call.self, Kind::dict_items).items();
  const Entries keys = keyed(call, pairs, call[0], Value::integer(by == "key" ? 0 : 1));
  return values_of(call, sorted_by_key(call.context, keys, call[2].truthy()));
}

Value unique(const Call& call) {
  Builder<Entry> kept(call.context);
  for (const Entry& pair : keyed(call, items_of(call), call[0], call[1])) {
    if (find_entry(call.context, kept.all(), pair.key) == nullptr) kept.add(pair);
  }
  return call.context.generator(values_of(call, kept.all()).items());
}

template <Operator beats>
Value extreme(const Call& call) {
  const Entry* best = nullptr;
  for (const Entry& pair : keyed(call, items_of(call), call[0], call[1])) {
    if (best == nullptr || apply(call.context, beats, pair.key, best->key).truthy()) best = &pair;
  }
  return best != nullptr ? best->value : Value::undefined("the extreme of an empty list");
}

Value sum(const Call& call) {
  Value total = call[1].otherwise(Value::integer(0));
  for (const Value item : follow_all(call, call[0])) total = apply(call.context, Operator::add, total, item);
  return total;
}

Value first(const Call& call) {
  const Items items = iterate(call.context, call.self);
  if (items.empty()) return Value::undefined("the first item of an empty list");
  if (auto* generator = object_if<Generator>(call.self)) generator->unread = items.subspan(1);
  return items.front();
}

Value last(const Call& call) {
  if (call.self.is(Kind::object)) call.self.expected("a list");
  const Items items = iterate(call.context, call.self);
  return items.empty() ? Value::undefined("the last item of an empty list") : items.back();
}

Value reverse(const Call& call) {
  const bool string = call.self.is(Kind::string);
  const Value reversed =
      slice(call.context, string ? call.self : Value::list(items_of(call)), {}, {}, Value::integer(-1));
  return string || call.self.is(Kind::object) ? reversed : call.context.generator(reversed.items());
}

Value batch(const Call& call) {
  const auto size = static_cast<size_t>(call[0].as_integer());
  if (call[0].as_integer() < 1) fail("a batch needs a size of 1 or more");
  Builder<Value> batches(call.context);
  for (Items rest = items_of(call); !rest.empty(); rest = rest.subspan(std::min(size, rest.size()))) {
    Builder<Value> row(call.context);
    for (const Value item : rest.first(std::min(size, rest.size()))) row.add(item);
    while (call[1].given() && row.size() < size) row.add(call[1]);
    batches.add(Value::list(row.all()));
  }
  return call.context.generator(batches.all());
}

Value map(const Call& call) {
  const auto& [positional, named] = call.arguments;
  if (!call.self.truthy()) return call.context.generator({});
  if (positional.empty()) {
    static constexpr Builtin by_attribute{"map", "attribute default?", [](const Call& inner) {
                                            return inner.context.generator(follow_all(inner, inner[0], inner[1]));
                                          }};
    return by_attribute(call.context, call.self, call.arguments);
  }
  const Builtin* filter = find_filter(positional[0].as_string());
  Builder<Value> results(call.context);
  for (const Value item : items_of(call)) {
    if (filter == nullptr) unknown("filter", positional[0].text());
    results.add((*filter)(call.context, item, {positional.subspan(1), named}));
  }
  return call.context.generator(results.all());
}

template <bool wanted, bool by_attribute>
Value select(const Call& call) {
  if (!call.self.truthy()) return call.context.generator({});
  Items rest = call.arguments.positional;
  if (by_attribute && rest.empty()) fail("selectattr and rejectattr need an attribute's name");
  const Value path = by_attribute ? rest.front() : Value();
  rest = rest.subspan(by_attribute ? 1 : 0);
  const Builtin* test = rest.empty() ? nullptr : find_test(rest[0].as_string());
  Builder<Value> kept(call.context);
  for (const Value item : items_of(call)) {
    Value verdict = follow(call.context, item, path);
    if (!rest.empty() && test == nullptr) unknown("test", rest[0].text());
    if (test != nullptr) verdict = (*test)(call.context, verdict, {rest.subspan(1), call.arguments.named});
    if (verdict.truthy() == wanted) kept.add(item);
  }
  return call.context.generator(kept.all());
}

Value items(const Call& call) {
  if (call.self.is(Kind::undefined)) return call.context.generator({});
  return call.context.generator(dict_view(call.context, call.self, Kind::dict_items).items());
}

Value attr(const Call& call) {
  if (!call.self.is(Kind::dict)) return attribute(call.context, call.self, call[0].as_string());
  return find_method(call.context, call.self, call[0].as_string()).otherwise(Value::undefined(call[0].text()));
}

Value with_default(const Call& call) {
  const bool lacking = call.self.is(Kind::undefined) || (call[1].truthy() && !call.self.truthy());
  return lacking ? call[0].otherwise(Value::string("")) : call.self;
}

Value join_items(const Call& call) {
  return join(call.context, follow_all(call, call[1]), to_text(call.context, call[0].otherwise(Value::string(""))));
}

std::string_view indentation(Context& context, Value width) {
  return (width.is(Kind::string) ? width : apply(context, Operator::multiply, Value::string(" "), width)).text();
}

Value tojson(const Call& call) {
  JsonStyle style{.ensure_ascii = call[0].truthy(), .sort_keys = call[3].truthy()};
  if (call[1].given() && !call.self.is(Kind::string)) {  // Python doesn't look at a lone string's indent
    style.indent = indentation(call.context, call[1]);
    style.item_separator = ",";
  }
  if (call[2].given()) {
    const Items separators = iterate(call.context, call[2]);
    if (separators.size() != 2) fail("tojson takes two separators");
    style.item_separator = separators[0].as_string();
    style.key_separator = separators[1].as_string();
  }
  return to_json(call.context, call.self, style);
}

Value indent(const Call& call) {
  const std::string_view margin = indentation(call.context, call[0].otherwise(Value::integer(4)));
  const Items lines = strings::lines(call.context, call.context.joined(call.self.as_string(), "\n"), false);
  std::string out;
  for (const Value& line : lines) {
    const bool is_first = &line == lines.data();
    if (!is_first) out += '\n';
    if (is_first ? call[1].truthy() : call[2].truthy() || line.truthy()) append(out, margin);
    out += line.text();
  }
  return call.context.string(out, call.self.is_markup());
}

// Unlike Python's title(), this starts a word only after a space, a hyphen or an opening bracket.
Value title(const Call& call) {
  std::string_view rest = text_of(call);
  call.context.spend(4 * rest.size());
  const auto separates = [](char32_t code) {
    return text::is_space(code) || std::u32string_view(U"-({[<").find(code) != std::string_view::npos;
  };
  std::string out;
  while (!rest.empty()) {
    const std::string_view word = rest;
    while (!rest.empty() && !separates(text::take(rest))) continue;
    const size_t initial = text::first_character(word).size();
    out += text::in_case(word.substr(0, initial), text::Case::upper);
    out += text::in_case(word.substr(initial, word.size() - rest.size() - initial), text::Case::lower);
  }
  return call.context.string(out);
}

Value wordcount(const Call& call) {
  std::string_view rest = text_of(call);
  call.context.spend(rest.size());
  size_t words = 0;
  for (bool in_word = false; !rest.empty();) {
    const char32_t code = text::take(rest);
    if (!std::exchange(in_word, code == '_' || text::is_alphanumeric(code)) && in_word) ++words;
  }
  return Value::count(words);
}

Value truncate(const Call& call) {
  const int64_t most = call[0].otherwise(Value::integer(255)).as_integer();
  const std::string_view end = call[2].otherwise(Value::string("...")).as_string();
  const int64_t leeway = call[3].given() ? call[3].as_integer() : 5;
  const auto end_size = static_cast<int64_t>(length(call.context, Value::string(end)));
  if (most < end_size || leeway < 0) fail("truncate's length is shorter than its ending, or its leeway is negative");
  if (static_cast<int64_t>(length(call.context, call.self)) - most <= leeway) return call.self;
  std::string_view kept = call.self.as_string().substr(0, text::offset_of(call.self.text(), most - end_size));
  if (!call[1].truthy()) kept = kept.substr(0, kept.rfind(' '));
  return Value::string(call.context.joined(kept, end));
}

Value format(const Call& call) {
  const auto& [positional, named] = call.arguments;
  if (!positional.empty() && !named.empty()) fail("'format' takes its values in order or by name, not both");
  return percent_format(call.context, text_of(call),
                        named.empty() ? Value::list(positional, Kind::tuple) : Value::dict(named));
}

template <typename Number, typename... Base>
std::optional<Number> parse_number(const Call& call, Base... base) {
  call.context.spend(call.self.text().size());
  std::string digits(text::strip_right(text::strip_left(call.self.text())));
  if (digits.starts_with('_') || digits.ends_with('_') || digits.find("__") != std::string::npos) return {};
  std::erase(digits, '_');
  if (digits.starts_with('+') && !digits.starts_with("+-")) digits.erase(0, 1);
  if (((base == 16 && digits.starts_with("0x")) || ...) || ((base == 8 && digits.starts_with("0o")) || ...) ||
      ((base == 2 && digits.starts_with("0b")) || ...)) {
    digits.erase(0, 2);
  }
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
  if (error == std::errc::invalid_argument || end != digits.data() + digits.size()) return {};
  if (error != std::errc()) fail("numbers beyond 64 bits aren't supported");
  return number;
}

std::optional<double> real_of(const Call& call) {
  if (call.self.is_number() || call.self.is(Kind::undefined)) return call.self.as_real();
  return call.self.is(Kind::string) ? parse_number<double>(call) : std::nullopt;
}

Value to_float(const Call& call) {
  const auto real = real_of(call);
  return real ? Value::real(*real) : call[0].otherwise(Value::real(0));
}

Value to_int(const Call& call) {
  if (call.self.is_whole()) return Value::integer(call.self.as_integer());
  if (call.self.is(Kind::string)) {
    const int64_t base = call[1].otherwise(Value::integer(10)).as_integer();
    if (base < 2 || base > 36) fail("'int' supports the bases from 2 to 36");
    if (const auto whole = parse_number<int64_t>(call, static_cast<int>(base))) return Value::integer(*whole);
  }
  const auto real = real_of(call);
  if (!real || !std::isfinite(*real)) return call[0].otherwise(Value::integer(0));
  if (std::abs(*real) >= 0x1p63) fail("integers beyond 64 bits aren't supported");
  return Value::integer(static_cast<int64_t>(*real));
}

Value absolute(const Call& call) {
  if (call.self.is(Kind::real)) return Value::real(std::abs(call.self.as_real()));
  return apply(call.context, call.self.as_integer() < 0 ? Operator::subtract : Operator::add, Value::integer(0),
               call.self);
}

Value round(const Call& call) {
  const int64_t places = std::clamp<int64_t>(call[0].otherwise(Value::integer(0)).as_integer(), -300, 300);
  const std::string_view method = call[1].otherwise(Value::string("common")).as_string();
  const double scale = std::pow(10.0, static_cast<double>(std::abs(places)));
  const double number = call.self.as_real();
  if (method == "ceil" || method == "floor") {
    const double factor = places < 0 ? 1 / scale : scale;
    return Value::real((method == "ceil" ? std::ceil(number * factor) : std::floor(number * factor)) / factor + 0.0);
  }
  if (method != "common") fail("round's method is 'common', 'ceil' or 'floor'");
  if (places < 0) {
    const Value rounded = Value::real(std::nearbyint(number / scale) * scale);
    return call.self.is_whole() ? to_int({call.context, rounded, call.arguments}) : rounded;
  }
  if (call.self.is_whole()) return Value::integer(call.self.as_integer());
  // Going through decimal digits rounds the exact value, which scaling would not.
  std::array<char, 640> digits{};
  const char* end =
      std::to_chars(digits.begin(), digits.end(), number, std::chars_format::fixed, static_cast<int>(places)).ptr;
  return to_float({call.context, Value::string({digits.data(), end}), call.arguments});
}

Value count(const Call& call) { return Value::count(length(call.context, call.self)); }
Value escape(const Call& call) { return escaped(call.context, call.self); }

constexpr auto filters = std::to_array<Builtin>({
    {"abs", "", absolute},
    {"attr", "name", attr},
    {"batch", "linecount fill_with?", batch},
    {"capitalize", "", strings::capitalize},
    {"center", "width?", strings::center},
    {"count", "", count},
    {"d", "default_value? boolean?", with_default},
    {"default", "default_value? boolean?", with_default},
    {"dictsort", "case_sensitive? by? reverse?", dictsort},
    {"e", "", escape},
    {"escape", "", escape},
    {"first", "", first},
    {"float", "default?", to_float},
    {"forceescape", "", [](const Call& call) { return escaped(call.context, Value::string(text_of(call))); }},
    {"format", "*", format},
    {"indent", "width? first? blank?", indent},
    {"int", "default? base?", to_int},
    {"items", "", items},
    {"join", "d? attribute?", join_items},
    {"last", "", last},
    {"length", "", count},
    {"list", "", [](const Call& call) { return Value::list(iterate(call.context, call.self)); }},
    {"lower", "", strings::lower},
    {"map", "*", map},
    {"max", "case_sensitive? attribute?", extreme<Operator::greater>},
    {"min", "case_sensitive? attribute?", extreme<Operator::less>},
    {"reject", "*", select<false, false>},
    {"rejectattr", "*", select<false, true>},
    {"replace", "old new count?", strings::replace},
    {"reverse", "", reverse},
    {"round", "precision? method?", round},
    {"safe", "", [](const Call& call) { return Value::string(text_of(call), true); }},
    {"select", "*", select<true, false>},
    {"selectattr", "*", select<true, true>},
    {"sort", "reverse? case_sensitive? attribute?", sort},
    {"string", "", [](const Call& call) { return Value::string(text_of(call), call.self.is_markup()); }},
    {"sum", "attribute? start?", sum},
    {"title", "", title},
    {"tojson", "ensure_ascii? indent? separators? sort_keys?", tojson},
    {"trim", "chars?", strings::strip},
    {"truncate", "length? killwords? end? leeway?", truncate},
    {"unique", "case_sensitive? attribute?", unique},
    {"upper", "", strings::upper},
    {"wordcount", "", wordcount},
});

}  // namespace

const Builtin* find_filter(std::string_view name) { return find_builtin(filters, name); }

Entries sorted_by_key(Context& context, Entries entries, bool reverse) {
  Builder<Entry> sorted(context, entries.size());
  for (const Entry& entry : entries) sorted.add(entry);
  std::ranges::stable_sort(sorted.all(), [&](const Entry& a, const Entry& b) {
    return reverse ? less(context, b.key, a.key) : less(context, a.key, b.key);
  });
  return sorted.all();
}

}  // namespace ballast::jinja
