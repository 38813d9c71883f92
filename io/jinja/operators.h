#pragma once

#include "io/jinja/context.h"

// Python's operators, and Jinja's rules for looking things up.
namespace ballast::jinja {

enum class Operator : uint8_t {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

Value apply(Context& context, Operator op, Value left, Value right);
bool equal(Context& context, Value left, Value right);
bool less(Context& context, Value left, Value right);

Items iterate(Context& context, Value value);
size_t length(Context& context, Value value);

const Entry* find_entry(Context& context, Entries entries, Value key);  // or null
void set_entry(Context& context, Builder<Entry>& entries, Value key, Value value);
Value dict_view(Context& context, Value dict, Kind kind);  // its keys(), values() or items()

Value attribute(Context& context, Value value, std::string_view name);  // value.name: a method wins over a key
Value subscript(Context& context, Value value, Value key);              // value[key]: a key wins over a method
Value slice(Context& context, Value value, Value start, Value stop, Value step);

}  // namespace ballast::jinja
