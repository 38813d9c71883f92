#include "io/jinja/operators.h"

#include <cmath>
#include <compare>
#include <limits>

#include "io/jinja/builtins.h"
#include "io/jinja/printing.h"
#include "io/jinja/text.h"

namespace ballast::jinja {
namespace {

[[noreturn]] void mismatch(std::string_view verb, Value left, Value right) {
  for (const Value side : {left, right}) {
    if (side.is(Kind::undefined)) side.expected("a value");
  }
  fail("can't {} {} and {}", verb, left.type_name(), right.type_name());
}

std::partial_ordering order_numbers(Value left, Value right) {
  if (left.is(Kind::real) || right.is(Kind::real)) return left.as_real() <=> right.as_real();
  if (left.is_oversized() != right.is_oversized()) return left.is_oversized() <=> right.is_oversized();
  return static_cast<int64_t>(left.bits()) <=> static_cast<int64_t>(right.bits());
}

bool are_like_sequences(Value left, Value right) {
  return left.kind() == right.kind() && (left.is(Kind::list) || left.is(Kind::tuple));
}

std::partial_ordering order(Context& context, Value left, Value right) {
  const Context::Level level(context);
  if (left.is_number() && right.is_number()) return order_numbers(left, right);
  if (left.is(Kind::string) && right.is(Kind::string)) {
    context.scan(left.text().size());
    return left.text() <=> right.text();
  }
  if (!are_like_sequences(left, right)) mismatch("compare", left, right);
  const Items a = left.items();
  const Items b = right.items();
  for (size_t at = 0; at < std::min(a.size(), b.size()); ++at) {
    if (!equal(context, a[at], b[at])) return order(context, a[at], b[at]);
  }
  return a.size() <=> b.size();
}

bool contains(Context& context, Value container, Value wanted) {
  if (container.is(Kind::string)) {
    context.scan(container.text().size());
    return text::find(container.text(), wanted.as_string()) != std::string_view::npos;
  }
  if (container.is(Kind::dict)) return find_entry(context, container.entries(), wanted) != nullptr;
  auto* generator = object_if<Generator>(container);
  const Items items = iterate(context, container);
  for (size_t at = 0; at < items.size(); ++at) {
    if (!equal(context, items[at], wanted)) continue;
    if (generator != nullptr) generator->unread = items.subspan(at + 1);
    return true;
  }
  return false;
}

bool power_overflows(int64_t base, int64_t exponent, int64_t& result) {
  for (result = 1; exponent != 0; exponent /= 2) {
    if (exponent % 2 != 0 && __builtin_mul_overflow(result, base, &result)) return true;
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
  }
  return false;
}

bool overflows(Operator op, int64_t a, int64_t b, int64_t& result) {
  if (op == Operator::add) return __builtin_add_overflow(a, b, &result);
  if (op == Operator::subtract) return __builtin_sub_overflow(a, b, &result);
  if (op == Operator::multiply) return __builtin_mul_overflow(a, b, &result);
  if (op == Operator::power) return power_overflows(a, b, result);
  if (b == -1 && a == std::numeric_limits<int64_t>::min()) return true;
  const int64_t rounded_up = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;  // Python's division rounds down
  result = op == Operator::modulo ? a % b + rounded_up * b : a / b - rounded_up;
  return false;
}

double real_arithmetic(Operator op, double a, double b) {
  if (op == Operator::add) return a + b;
  if (op == Operator::subtract) return a - b;
  if (op == Operator::multiply) return a * b;
  if (op == Operator::divide) return a / b;
  if (op == Operator::power) {
    const double result = std::pow(a, b);
    if (!std::isfinite(result)) fail("{} ** {} isn't a finite real number", a, b);
    return result;
  }
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  if (op == Operator::modulo) return std::copysign(remainder, b);
  return std::copysign(std::round((a - remainder) / b), a / b);
}

Value arithmetic(Operator op, Value left, Value right) {
  if (op >= Operator::divide && op <= Operator::modulo && !right.truthy()) fail("division by zero");
  if (!left.is_whole() || !right.is_whole() || op == Operator::divide ||
      (op == Operator::power && right.as_integer() < 0)) {
    return Value::real(real_arithmetic(op, left.as_real(), right.as_real()));
  }
  int64_t result = 0;
  if (overflows(op, left.as_integer(), right.as_integer(), result)) fail("integers beyond 64 bits aren't supported");
  return Value::integer(result);
}

std::string_view bytes_of(Value value) {
  if (value.is(Kind::string)) return value.text();
  return {reinterpret_cast<const char*>(value.items().data()), value.items().size_bytes()};
}

Value from_bytes(std::string_view bytes, Value like) {
  if (like.is(Kind::string)) return Value::string(bytes, like.is_markup());
  return Value::list({reinterpret_cast<const Value*>(bytes.data()), bytes.size() / sizeof(Value)}, like.kind());
}

Value add(Context& context, Value left, Value right) {
  if (left.is(Kind::string) && right.is(Kind::string)) {
    if (left.is_markup() || right.is_markup()) {
      left = escaped(context, left);
      right = escaped(context, right);
    }
  } else if (!are_like_sequences(left, right)) {
    mismatch("add", left, right);
  }
  return from_bytes(context.joined(bytes_of(left), bytes_of(right)), left);
}

Value repeat(Context& context, Value what, Value times) {
  if (what.is_whole()) std::swap(what, times);
  if (!times.is_whole() || !(what.is(Kind::string) || are_like_sequences(what, what)))
    mismatch("multiply", what, times);
  const std::string_view bytes = bytes_of(what);
  const size_t size = bytes.size() * std::clamp<int64_t>(times.as_integer(), 0, limits::text_bytes + 1);
  check_text_size(size);
  char* copies = context.reserve<char>(size);
  for (size_t at = 0; at < size; at += bytes.size()) std::ranges::copy(bytes, copies + at);
  return from_bytes({copies, size}, what);
}

bool equal_containers(Context& context, Value left, Value right) {
  const Context::Level level(context);
  if (length(context, left) != length(context, right)) return false;
  if (left.is(Kind::dict)) {
    return std::ranges::all_of(left.entries(), [&](const Entry& entry) {
      const Entry* other = find_entry(context, right.entries(), entry.key);
      return other != nullptr && equal(context, entry.value, other->value);
    });
  }
  if (left.is_sequence()) {
    return std::ranges::equal(left.items(), right.items(), [&](Value a, Value b) { return equal(context, a, b); });
  }
  return !left.is(Kind::dict_values) &&
         std::ranges::all_of(left.items(), [&](Value item) { return contains(context, right, item); });
}

bool hashable(Value key) { return !key.is(Kind::list) && !key.is(Kind::dict); }

Value item_at(Context& context, Value sequence, int64_t index) {
  const auto size = static_cast<int64_t>(length(context, sequence));
  if (index < 0) index += size;
  if (index < 0 || index >= size) return Value::undefined("an item past the end");
  if (!sequence.is(Kind::string)) return sequence.items()[index];
  return Value::string(text::first_character(sequence.text().substr(text::offset_of(sequence.text(), index))));
}

}  // namespace

bool equal(Context& context, Value left, Value right) {
  context.spend(1);
  if (left.is_number() && right.is_number()) return order_numbers(left, right) == 0;
  if (left.kind() != right.kind()) return false;
  if (left.is(Kind::string)) {
    if (left.text().size() != right.text().size()) return false;
    context.scan(left.text().size());
    return left.text() == right.text();
  }
  if (left.is(Kind::object)) return &left.as_object() == &right.as_object();
  return left.kind() <= Kind::none || equal_containers(context, left, right);
}

bool less(Context& context, Value left, Value right) { return order(context, left, right) < 0; }

Value apply(Context& context, Operator op, Value left, Value right) {
  if (op < Operator::concatenate && left.is_number() && right.is_number()) return arithmetic(op, left, right);
  switch (op) {
    case Operator::add:
      return add(context, left, right);
    case Operator::multiply:
      return repeat(context, left, right);
    case Operator::concatenate: {
      const std::string_view start = to_text(context, left);
      return Value::string(context.joined(start, to_text(context, right)));
    }
    case Operator::equal:
    case Operator::not_equal:
      return Value::boolean(equal(context, left, right) == (op == Operator::equal));
    case Operator::less:
    case Operator::greater_equal:
    case Operator::greater:
    case Operator::less_equal: {
      const auto found = order(context, left, right);
      if (found == 0) return Value::boolean(op == Operator::less_equal || op == Operator::greater_equal);
      return Value::boolean(op <= Operator::less_equal ? found < 0 : found > 0);
    }
    case Operator::in:
    case Operator::not_in:
      return Value::boolean(contains(context, right, left) == (op == Operator::in));
    default:
      if (op == Operator::modulo && left.is(Kind::string)) return percent_format(context, left.text(), right);
      mismatch("do arithmetic on", left, right);
  }
}

Items iterate(Context& context, Value value) {
  Items items;
  if (value.has_items()) {
    items = value.items();
  } else if (value.is(Kind::dict)) {
    items = dict_view(context, value, Kind::dict_keys).items();
  } else if (value.is(Kind::string)) {
    Builder<Value> characters(context, length(context, value));
    for (std::string_view rest = value.text(); !rest.empty();
         rest.remove_prefix(characters.all().back().text().size())) {
      characters.add(Value::string(text::first_character(rest)));
    }
    items = characters.all();
  } else if (auto* generator = object_if<Generator>(value)) {
    items = std::exchange(generator->unread, {});
  } else if (!value.is(Kind::undefined)) {
    value.expected("something to loop over");
  }
  return items;
}

size_t length(Context& context, Value value) {
  if (value.has_items()) return value.items().size();
  if (value.is(Kind::dict)) return value.entries().size();
  if (value.is(Kind::undefined)) return 0;
  if (!value.is(Kind::string)) value.expected("something with a length");
  context.scan(value.text().size());
  return text::length(value.text());
}

const Entry* find_entry(Context& context, Entries entries, Value key) {
  if (!hashable(key)) fail("a {} can't be a key", key.type_name());
  for (const Entry& entry : entries) {
    if (equal(context, entry.key, key)) return &entry;
  }
  return nullptr;
}

void set_entry(Context& context, Builder<Entry>& entries, Value key, Value value) {
  if (const Entry* found = find_entry(context, entries.all(), key)) {
    entries.all()[found - entries.all().data()].value = value;
  } else {
    entries.add({key, value});
  }
}

Value dict_view(Context& context, Value dict, Kind kind) {
  if (!dict.is(Kind::dict)) dict.expected("a dict");
  Builder<Value> view(context, dict.entries().size());
  for (const auto& [key, value] : dict.entries()) {
    if (kind == Kind::dict_items) {
      view.add(context.tuple({key, value}));
    } else {
      view.add(kind == Kind::dict_keys ? key : value);
    }
  }
  return Value::list(view.all(), kind);
}

Value attribute(Context& context, Value value, std::string_view name) {
  if (value.is(Kind::undefined)) value.expected("a value");
  if (value.is(Kind::object)) return value.as_object().attribute(context, name);
  if (const Value method = find_method(context, value, name); method.given()) return method;
  const Entry* entry = value.is(Kind::dict) ? find_entry(context, value.entries(), Value::string(name)) : nullptr;
  return entry != nullptr ? entry->value : Value::undefined(name);
}

Value subscript(Context& context, Value value, Value key) {
  if (value.is(Kind::undefined)) value.expected("a value");
  if (value.is(Kind::dict) && hashable(key)) {
    if (const Entry* entry = find_entry(context, value.entries(), key)) return entry->value;
  }
  if (key.is(Kind::string)) return attribute(context, value, key.text());
  if (key.is_whole() && (value.is_sequence() || value.is(Kind::string)))
    return item_at(context, value, key.as_integer());
  return Value::undefined("an item that isn't there");
}

Value slice(Context& context, Value value, Value start, Value stop, Value step) {
  if (!value.is_sequence() && !value.is(Kind::string)) value.expected("a string or a list to slice");
  const auto size = static_cast<int64_t>(length(context, value));
  const int64_t stride = step.given() ? std::clamp(step.as_integer(), -size - 1, size + 1) : 1;
  if (stride == 0) fail("a slice's step can't be zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = size + low;
  const auto bound = [&](Value given, int64_t fallback) {
    if (!given.given()) return fallback;
    const int64_t index = given.as_integer();
    return std::clamp(index < 0 ? index + size : index, low, high);
  };
  const int64_t first = bound(start, stride > 0 ? low : high);
  const int64_t last = bound(stop, stride > 0 ? high : low);
  if (stride == 1) {
    const auto count = static_cast<size_t>(std::max<int64_t>(last - first, 0));
    if (value.is_sequence()) return Value::list(value.items().subspan(first, count), value.kind());
    const std::string_view rest = value.text().substr(text::offset_of(value.text(), first));
    return Value::string(rest.substr(0, text::offset_of(rest, count)), value.is_markup());
  }
  const Items items = iterate(context, value);
  Builder<Value> chosen(context);
  for (int64_t at = first; stride > 0 ? at < last : at > last; at += stride) chosen.add(items[at]);
  return value.is_sequence() ? Value::list(chosen.all(), value.kind()) : join(context, chosen.all(), "");
}

}  // namespace ballast::jinja
