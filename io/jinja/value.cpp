#include "io/jinja/value.h"

#include <fmt/format.h>

#include <memory>

#include "io/jinja/context.h"

namespace ballast::jinja {

void throw_problem(fmt::string_view format, fmt::format_args arguments) {
  throw Problem(fmt::vformat(format, arguments));
}

Value Value::count(uint64_t value) {
  Value result = integer(static_cast<int64_t>(value));
  result.flag_ = result.integer_ < 0;
  return result;
}

Value Value::real(double value) {
  Value result(Kind::real, 0);
  result.real_ = value;
  return result;
}

bool Value::truthy() const {
  if (is_whole()) return integer_ != 0;
  if (is(Kind::real)) return real_ != 0;
  return is(Kind::object) || (kind_ >= Kind::string && size_ != 0);
}

std::string_view Value::type_name() const {
  static constexpr std::array names{"nothing", "Undefined", "None",  "bool",      "int",         "float",      "str",
                                    "list",    "tuple",     "range", "dict_keys", "dict_values", "dict_items", "dict"};
  return is(Kind::object) ? as_object().type_name() : names[static_cast<size_t>(kind_)];
}

int64_t Value::as_integer() const {
  if (!is_whole()) expected("an integer");
  if (flag_) fail("arithmetic on integers beyond 64 bits isn't supported");
  return integer_;
}

double Value::as_real() const {
  if (!is_number()) expected("a number");
  if (is(Kind::real)) return real_;
  return flag_ ? static_cast<double>(bits()) : static_cast<double>(integer_);
}

void Value::expected(std::string_view wanted) const {
  if (is(Kind::undefined)) fail("'{}' is undefined", text());
  fail("expected {}, found {}", wanted, type_name());
}

Value Object::call(Context&, const Arguments&) { fail("a {} can't be called", type_name()); }

Context::~Context() {
  for (void* block : blocks_) ::operator delete(block);
}

void* Context::allocate(size_t bytes) {
  scan(bytes);
  void* start = room_.begin;
  if (start == nullptr || std::align(alignof(Value), bytes, start, room_.size) == nullptr) {
    room_.size = std::max(bytes, size_t{32} << 10);
    bytes_held_ += room_.size;
    if (bytes_held_ > limits::memory_bytes) fail("rendering takes over {} MiB of memory", limits::memory_bytes >> 20);
    void*& block = blocks_.emplace_back();
    start = block = ::operator new(room_.size);
  }
  room_ = {static_cast<char*>(start) + bytes, room_.size - bytes};
  return start;
}

Value Context::string(std::string_view text, bool markup) {
  check_text_size(text.size());
  char* copy = reserve<char>(text.size());
  std::ranges::copy(text, copy);
  return Value::string({copy, text.size()}, markup);
}

Value Context::tuple(std::initializer_list<Value> items) {
  auto* copy = reserve<Value>(items.size());
  std::uninitialized_copy_n(items.begin(), items.size(), copy);
  return Value::list({copy, items.size()}, Kind::tuple);
}

bool Context::Room::extend(std::string_view left, std::string_view right) {
  if (left.data() + left.size() != begin || right.size() > size) return false;
  begin = std::ranges::copy(right, begin).out;
  size -= right.size();
  return true;
}

std::string_view Context::joined(std::string_view left, std::string_view right) {
  if (left.empty()) return right;
  const size_t size = left.size() + right.size();
  check_text_size(size);
  if (room_.extend(left, right)) return {room_.begin - size, size};
  const size_t spare = left.size() < 4096 ? 0 : size / 2;
  if (spare != 0) {
    for (Room& tail : tails_) {
      if (tail.extend(left, right)) return {tail.begin - size, size};
    }
  }
  char* start = reserve<char>(size + spare);
  std::ranges::copy(right, std::ranges::copy(left, start).out);
  if (spare != 0) tails_[tails_made_++ % tails_.size()] = {start + size, spare};
  return {start, size};
}

}  // namespace ballast::jinja
