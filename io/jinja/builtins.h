#pragma once

#include "io/jinja/context.h"

// Filters, tests, methods and global functions.
namespace ballast::jinja {

struct Call {
  Context& context;
  Value self;  // what is filtered or tested, or whose method this is
  const Arguments& arguments;
  std::array<Value, 4> bound{};  // in the order of the parameters; absent where not given

  Value operator[](size_t parameter) const { return bound[parameter]; }
};

struct Builtin {
  std::string_view name;
  // Such as "old new count?", where the last is optional. With "*" the function reads the arguments for itself.
  std::string_view parameters;
  Value (*function)(const Call&);

  Value operator()(Context& context, Value self, const Arguments& arguments) const;
};

// Each find_ function returns null, or an absent Value, for a name that it doesn't know.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
Value find_method(Context& context, Value self, std::string_view name);
Value find_global(Context& context, std::string_view name);

Value as_function(Context& context, const Builtin& builtin, Value self);
[[noreturn]] void unknown(std::string_view what, std::string_view name);

struct Namespace final : Object {
  explicit Namespace(const Builder<Entry>& initial) : entries(initial) {}
  std::string_view type_name() const override { return "namespace"; }
  Value attribute(Context& context, std::string_view name) override;
  Builder<Entry> entries;
};

// The string functions that a filter or a test shares with a method. Each takes `self` as text.
namespace strings {
Value strip(const Call& call);
Value replace(const Call& call);
Value center(const Call& call);
Value lower(const Call& call);
Value upper(const Call& call);
Value capitalize(const Call& call);
Value is_lower(const Call& call);
Value is_upper(const Call& call);
Items lines(Context& context, std::string_view rest, bool keep_ends);
}  // namespace strings

Entries sorted_by_key(Context& context, Entries entries, bool reverse);  // stable

}  // namespace ballast::jinja
