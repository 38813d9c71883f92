// How builtins are called; and Jinja's tests and global functions.
#include "io/jinja/builtins.h"

#include "io/jinja/operators.h"
#include "io/jinja/printing.h"

namespace ballast::jinja {
namespace {

class Function final : public Object {
 public:
  Function(const Builtin& builtin, Value self) : builtin_(builtin), self_(self) {}
  std::string_view type_name() const override { return "function"; }
  bool callable() const override { return true; }
  Value call(Context& context, const Arguments& arguments) override { return builtin_(context, self_, arguments); }

 private:
  const Builtin& builtin_;
  Value self_;
};

void bind(const Builtin& builtin, Call& call) {
  const auto& [positional, named] = call.arguments;
  size_t index = 0;
  size_t used = 0;
  for (std::string_view rest = builtin.parameters; !rest.empty(); ++index) {
    std::string_view name = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(rest.size(), name.size() + 1));
    const bool optional = name.ends_with('?');
    if (optional) name.remove_suffix(1);
    if (index < positional.size()) {
      call.bound.at(index) = positional[index];
      ++used;
    } else if (const Entry* entry = find_entry(call.context, named, Value::string(name))) {
      call.bound.at(index) = entry->value;
      ++used;
    } else if (!optional) {
      fail("'{}' needs the argument '{}'", builtin.name, name);
    }
  }
  if (used != positional.size() + named.size()) {
    fail("'{}' is given an argument that it doesn't take; it takes ({})", builtin.name, builtin.parameters);
  }
}

template <Kind... kinds>
Value is_kind(const Call& call) {
  return Value::boolean((call.self.is(kinds) || ...));
}

template <Operator op>
Value compares(const Call& call) {
  return apply(call.context, op, call.self, call[0]);
}

Value leaves(const Call& call, Value divisor, int remainder) {
  const Value found = apply(call.context, Operator::modulo, call.self, divisor);
  return Value::boolean(equal(call.context, found, Value::integer(remainder)));
}

Value is_iterable(const Call& call) {
  return Value::boolean(call.self.is(Kind::undefined) || object_if<Generator>(call.self) != nullptr ||
                        (call.self.kind() >= Kind::string && call.self.kind() <= Kind::dict));
}

Value is_callable(const Call& call) {
  return Value::boolean(call.self.is(Kind::undefined) ||
                        (call.self.is(Kind::object) && call.self.as_object().callable()));
}

Value is_same(const Call& call) {
  const Value other = call[0];
  if (call.self.kind() != other.kind() || other.is(Kind::undefined)) return Value::boolean(false);
  const bool by_value = other.kind() <= Kind::string;
  return Value::boolean((by_value || call.self.bits() == other.bits()) && equal(call.context, call.self, other));
}

constexpr auto tests = std::to_array<Builtin>({
    {"defined", "", [](const Call& call) { return Value::boolean(!call.self.is(Kind::undefined)); }},
    {"undefined", "", is_kind<Kind::undefined>},
    {"none", "", is_kind<Kind::none>},
    {"boolean", "", is_kind<Kind::boolean>},
    {"true", "", [](const Call& call) { return Value::boolean(call.self.is(Kind::boolean) && call.self.truthy()); }},
    {"false", "", [](const Call& call) { return Value::boolean(call.self.is(Kind::boolean) && !call.self.truthy()); }},
    {"integer", "", is_kind<Kind::integer>},
    {"float", "", is_kind<Kind::real>},
    {"number", "", is_kind<Kind::boolean, Kind::integer, Kind::real>},
    {"string", "", is_kind<Kind::string>},
    {"mapping", "", is_kind<Kind::dict>},
    {"sequence", "", is_kind<Kind::undefined, Kind::string, Kind::list, Kind::tuple, Kind::range, Kind::dict>},
    {"iterable", "", is_iterable},
    {"callable", "", is_callable},
    {"escaped", "", [](const Call& call) { return Value::boolean(call.self.is_markup()); }},
    {"sameas", "other", is_same},
    {"odd", "", [](const Call& call) { return leaves(call, Value::integer(2), 1); }},
    {"even", "", [](const Call& call) { return leaves(call, Value::integer(2), 0); }},
    {"divisibleby", "num", [](const Call& call) { return leaves(call, call[0], 0); }},
    {"lower", "", strings::is_lower},
    {"upper", "", strings::is_upper},
    {"filter", "",
     [](const Call& call) { return Value::boolean(find_filter(to_text(call.context, call.self)) != nullptr); }},
    {"test", "",
     [](const Call& call) { return Value::boolean(find_test(to_text(call.context, call.self)) != nullptr); }},
    {"in", "seq", compares<Operator::in>},
    {"equalto", "b", compares<Operator::equal>},
    {"eq", "b", compares<Operator::equal>},
    {"==", "b", compares<Operator::equal>},
    {"ne", "b", compares<Operator::not_equal>},
    {"!=", "b", compares<Operator::not_equal>},
    {"lessthan", "b", compares<Operator::less>},
    {"lt", "b", compares<Operator::less>},
    {"<", "b", compares<Operator::less>},
    {"le", "b", compares<Operator::less_equal>},
    {"<=", "b", compares<Operator::less_equal>},
    {"greaterthan", "b", compares<Operator::greater>},
    {"gt", "b", compares<Operator::greater>},
    {">", "b", compares<Operator::greater>},
    {"ge", "b", compares<Operator::greater_equal>},
    {">=", "b", compares<Operator::greater_equal>},
});

Value range(const Call& call) {
  const bool only_stop = call[1].is(Kind::absent);
  int64_t at = only_stop ? 0 : call[0].as_integer();
  const int64_t stop = call[only_stop ? 0 : 1].as_integer();
  const int64_t step = call[2].otherwise(Value::integer(1)).as_integer();
  if (step == 0) fail("a range's step can't be zero");
  Builder<Value> items(call.context);
  while (step > 0 ? at < stop : at > stop) {
    if (items.size() == limits::range_items) fail("a range has over {} items", limits::range_items);
    items.add(Value::integer(at));
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return Value::list(items.all(), Kind::range);
}

// Reads the arguments of Python's dict().
Builder<Entry> entries_of(const Call& call) {
  const auto& [positional, named] = call.arguments;
  if (positional.size() > 1) fail("a dict or a namespace is made from one value at most, and named arguments");
  Builder<Entry> entries(call.context, named.size());
  for (Value pairs : positional) {
    if (pairs.is(Kind::undefined)) pairs.expected("a dict");
    if (pairs.is(Kind::dict)) pairs = dict_view(call.context, pairs, Kind::dict_items);
    for (const Value pair : iterate(call.context, pairs)) {
      const Items both = iterate(call.context, pair);
      if (both.size() != 2) fail("a dict is made from pairs, not from lists of {}", both.size());
      set_entry(call.context, entries, both[0], both[1]);
    }
  }
  for (const auto& [key, value] : named) set_entry(call.context, entries, key, value);
  return entries;
}

Value strftime_now(const Call& call) {
  if (call[0].as_string().size() > 256) fail("strftime_now's format is over 256 bytes long");
  // Python's time has no zone, and adds %f. The leading dot tells an empty result from a failure.
  std::string format = ".";
  for (std::string_view rest = call[0].text(); !rest.empty();) {
    const std::string_view piece = rest.substr(0, rest.front() == '%' ? 2 : 1);
    if (piece != "%z" && piece != "%Z") format += piece == "%f" ? "000000" : piece;
    rest.remove_prefix(piece.size());
  }
  const std::time_t now = call.context.now();
  std::tm parts{};
  gmtime_r(&now, &parts);
  std::array<char, 4096> out{};
  const size_t size = std::strftime(out.data(), out.size(), format.c_str(), &parts);
  if (size == 0) fail("strftime_now's result is over {} bytes long", out.size());
  call.context.spend(size);
  return call.context.string({out.data() + 1, size - 1});
}

class Joiner final : public Object {
 public:
  explicit Joiner(Value separator) : separator_(separator) {}
  std::string_view type_name() const override { return "joiner"; }
  bool callable() const override { return true; }
  Value call(Context&, const Arguments&) override { return std::exchange(next_, separator_); }

 private:
  Value separator_;
  Value next_ = Value::string("");
};

class Cycler final : public Object {
 public:
  explicit Cycler(Items items) : items_(items) {
    if (items.empty()) fail("'cycler' needs at least one item");
  }
  std::string_view type_name() const override { return "cycler"; }
  Value attribute(Context& context, std::string_view name) override {
    static constexpr auto methods = std::to_array<Builtin>({{"next", "", next}, {"reset", "", reset}});
    if (const Builtin* method = find_builtin(methods, name)) return as_function(context, *method, Value::object(this));
    return name == "current" ? items_[turns_ % items_.size()] : Value::undefined(name);
  }

 private:
  static Value next(const Call& call) {
    auto& self = static_cast<Cycler&>(call.self.as_object());
    return self.items_[self.turns_++ % self.items_.size()];
  }
  static Value reset(const Call& call) {
    static_cast<Cycler&>(call.self.as_object()).turns_ = 0;
    return Value::none();
  }

  Items items_;
  size_t turns_ = 0;
};

Value raise_exception(const Call& call) {
  fail("the template says \"{}\"", to_text(call.context, call[0]).substr(0, 2000));
}

constexpr auto globals = std::to_array<Builtin>({
    {"raise_exception", "message", raise_exception},
    {"strftime_now", "format", strftime_now},
    {"range", "start stop? step?", range},
    {"dict", "*", [](const Call& call) { return Value::dict(entries_of(call).all()); }},
    {"namespace", "*", [](const Call& call) { return Value::object(call.context.make<Namespace>(entries_of(call))); }},
    {"cycler", "*",
     [](const Call& call) { return Value::object(call.context.make<Cycler>(call.arguments.positional)); }},
    {"joiner", "sep?",
     [](const Call& call) { return Value::object(call.context.make<Joiner>(call[0].otherwise(Value::string(", ")))); }},
});

}  // namespace

Value Builtin::operator()(Context& context, Value self, const Arguments& arguments) const {
  const Context::Level level(context);
  if (function == nullptr) unknown("method", name);
  Call call{context, self, arguments};
  if (parameters != "*") bind(*this, call);
  return function(call);
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

const Builtin* find_test(std::string_view name) { return find_builtin(tests, name); }

Value find_global(Context& context, std::string_view name) {
  const Builtin* global = find_builtin(globals, name);
  return global != nullptr ? as_function(context, *global, Value::none()) : Value();
}

Value as_function(Context& context, const Builtin& builtin, Value self) {
  return Value::object(context.make<Function>(builtin, self));
}

void unknown(std::string_view what, std::string_view name) {
  fail("the {} '{}' is unknown or not supported", what, name);
}

Value Namespace::attribute(Context& context, std::string_view name) {
  const Entry* entry = find_entry(context, entries.all(), Value::string(name));
  return entry != nullptr && !name.starts_with('_') ? entry->value : Value::undefined(name);  // as the sandbox has it
}

}  // namespace ballast::jinja
