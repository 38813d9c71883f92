// Python's two kinds of format string.
#include <fmt/format.h>

#include <cmath>

#include "io/jinja/operators.h"
#include "io/jinja/printing.h"
#include "io/jinja/text.h"

namespace ballast::jinja {
namespace {

struct Spec {
  std::string_view fill = " ";
  char align = 0;  // '=' pads between the sign and the digits
  char sign = 0;
  size_t width = 0;
  bool thousands = false;
  std::optional<size_t> precision;
  char type = 0;
};

bool is_one_of(char c, std::string_view choices) { return choices.find(c) != std::string_view::npos; }

// Removes the first character and returns it, if it is one of the choices.
char accept(std::string_view& rest, std::string_view choices) {
  if (rest.empty() || !is_one_of(rest.front(), choices)) return 0;
  const char found = rest.front();
  rest.remove_prefix(1);
  return found;
}

size_t read_count(std::string_view& rest) {
  size_t count = 0;
  while (const char digit = accept(rest, "0123456789")) {
    count = 10 * count + (digit - '0');
    check_text_size(count);
  }
  return count;
}

std::string_view read_until(std::string_view& rest, std::string_view ends) {
  const std::string_view found = rest.substr(0, rest.find_first_of(ends));
  rest.remove_prefix(found.size());
  return found;
}

std::string digits_of(Context& context, Value number, const Spec& spec) {
  const size_t precision = spec.precision.value_or(6);
  if (is_one_of(spec.type, "eEfFgG")) {
    return fmt::format(fmt::runtime(fmt::format("{{:.{}{}}}", precision, spec.type)), number.as_real());
  }
  if (spec.type == '%') return fmt::format("{:.{}f}%", 100 * number.as_real(), precision);
  if (spec.precision || (spec.type != 0 && !is_one_of(spec.type, "bdoxX"))) {
    fail("this format isn't supported for {}: use one such as d, x or .2f", number.type_name());
  }
  if (spec.type == 0 && !number.is(Kind::boolean)) return std::string(to_text(context, number));
  return fmt::format(fmt::runtime(fmt::format("{{:{}}}", spec.type == 0 ? 'd' : spec.type)), number.as_integer());
}

void write_padded(std::string& out, std::string_view sign, std::string_view body, const Spec& spec, char usual_align) {
  const size_t padding = spec.width - std::min(spec.width, sign.size() + text::length(body));
  const char align = spec.align != 0 ? spec.align : usual_align;
  size_t before = align == '<' ? 0 : padding;
  if (align == '^') before /= 2;
  if (align == '=') out += sign;
  for (size_t at = 0; at < before; ++at) out += spec.fill;
  if (align != '=') out += sign;
  out += body;
  for (size_t at = before; at < padding; ++at) out += spec.fill;
  check_text_size(out.size());
}

void write_field(Context& context, std::string& out, Value value, const Spec& spec) {
  context.spend(8 + spec.width + spec.precision.value_or(0));
  if (value.is(Kind::string) && (spec.type == 0 || spec.type == 's')) {
    const std::string_view all = value.text();
    write_padded(out, "", all.substr(0, text::offset_of(all, spec.precision.value_or(all.size()))), spec, '<');
    return;
  }
  if (!value.is_number()) value.expected("a number for this format");
  std::string digits = digits_of(context, value, spec);
  std::string sign(spec.sign == '+' || spec.sign == ' ' ? 1 : 0, spec.sign);
  if (digits.starts_with('-')) {
    sign = '-';
    digits.erase(0, 1);
  }
  if (spec.thousands) {
    for (size_t at = std::min(digits.find_first_not_of("0123456789"), digits.size()); at > 3; at -= 3) {
      digits.insert(at - 3, 1, ',');
    }
  }
  write_padded(out, sign, digits, spec, '>');
}

Value repr_of(Context& context, Value value) {
  std::string out;
  print_repr(context, out, value);
  return context.string(out);
}

Spec read_percent_spec(std::string_view& rest) {
  Spec spec{.align = '>'};
  bool zeros = false;
  while (const char flag = accept(rest, "-+ 0")) {
    if (flag == '-') spec.align = '<';
    if (flag == '+' || (flag == ' ' && spec.sign == 0)) spec.sign = flag;
    zeros |= flag == '0';
  }
  spec.width = read_count(rest);
  if (accept(rest, ".") != 0) spec.precision = read_count(rest);
  spec.type = accept(rest, "srdioxXeEfFgG");
  if (spec.type == 0) fail("the format '%{}' isn't supported", text::first_character(rest));
  if (zeros && spec.align == '>' && !is_one_of(spec.type, "sr")) {
    spec.fill = "0";
    spec.align = '=';
  }
  return spec;
}

void write_percent_field(Context& context, std::string& out, Value value, Spec spec) {
  if (is_one_of(spec.type, "sr")) {
    value = spec.type == 'r' ? repr_of(context, value) : Value::string(to_text(context, value));
    spec.type = 's';
  } else if (is_one_of(spec.type, "di")) {
    if (value.is(Kind::real) && std::abs(value.as_real()) < 0x1p63) {
      value = Value::integer(static_cast<int64_t>(value.as_real()));
    }
    spec.type = 'd';
  }
  write_field(context, out, value, spec);
}

Spec read_brace_spec(std::string_view whole, bool number) {
  Spec spec;
  std::string_view rest = whole.substr(text::first_character(whole).size());
  spec.align = accept(rest, "<>^=");
  if (spec.align != 0) {
    spec.fill = text::first_character(whole);
  } else {
    rest = whole;
    spec.align = accept(rest, "<>^=");
  }
  spec.sign = accept(rest, "+- ");
  if (accept(rest, "0") != 0) {
    if (spec.fill == " ") spec.fill = "0";
    if (spec.align == 0 && number) spec.align = '=';
  }
  spec.width = read_count(rest);
  spec.thousands = spec.fill != "0" && accept(rest, ",") != 0;
  if (accept(rest, ".") != 0) spec.precision = read_count(rest);
  spec.type = accept(rest, "sbdoxXeEfFgG%");
  if (!rest.empty()) fail("the format '{}' isn't supported", whole);
  return spec;
}

Value key_of(std::string_view name) {
  if (name.empty() || name.find_first_not_of("0123456789") != std::string_view::npos) return Value::string(name);
  return Value::count(read_count(name));
}

// Reads a field's name, such as `0`, `user.name` or `[1]`.
Value read_field(Context& context, std::string_view& rest, const Arguments& arguments, size_t& next) {
  const std::string_view name = read_until(rest, ".[!:}");
  const Value key = name.empty() ? Value::count(next++) : key_of(name);
  const Entry* named = find_entry(context, arguments.named, key);
  if (named == nullptr && (!key.is_whole() || key.bits() >= arguments.positional.size())) {
    fail("format() has no value for the field '{}'", to_text(context, key));
  }
  Value value = named != nullptr ? named->value : arguments.positional[key.bits()];
  while (const char opening = accept(rest, ".[")) {
    value = opening == '.' ? attribute(context, value, read_until(rest, ".[!:}"))
                           : subscript(context, value, key_of(read_until(rest, "]")));
    accept(rest, "]");
  }
  if (accept(rest, "!") == 0) return value;
  const char conversion = accept(rest, "rs");
  if (conversion == 0) fail("format() supports only the conversions !r and !s");
  return conversion == 'r' ? repr_of(context, value) : Value::string(to_text(context, value));
}

}  // namespace

Value percent_format(Context& context, std::string_view format, Value values) {
  context.spend(format.size());
  Items unused = values.is(Kind::tuple) ? values.items() : Items(&values, 1);
  std::string out(read_until(format, "%"));
  for (; accept(format, "%") != 0; append(out, read_until(format, "%"))) {
    if (accept(format, "%") != 0) {
      out += '%';
    } else if (accept(format, "(") != 0) {
      const std::string_view name = read_until(format, ")");
      const Entry* entry = values.is(Kind::dict) ? find_entry(context, values.entries(), Value::string(name)) : nullptr;
      if (entry == nullptr || accept(format, ")") == 0) fail("the format string has no value for '{}'", name);
      write_percent_field(context, out, entry->value, read_percent_spec(format));
    } else {
      if (unused.empty()) fail("the format string has too few values");
      write_percent_field(context, out, unused.front(), read_percent_spec(format));
      unused = unused.subspan(1);
    }
  }
  const bool may_be_unused = values.is(Kind::dict) || values.is(Kind::list) || values.is(Kind::undefined);
  if (!unused.empty() && !may_be_unused) fail("the format string has too many values");
  return context.string(out);
}

Value brace_format(Context& context, std::string_view format, const Arguments& arguments) {
  context.spend(format.size());
  std::string out(read_until(format, "{}"));
  for (size_t next = 0; !format.empty(); append(out, read_until(format, "{}"))) {
    const char brace = accept(format, "{}");
    if (accept(format, {&brace, 1}) != 0) {
      out += brace;
      continue;
    }
    if (brace == '}') fail("the format string has a single '}}'");
    const Value value = read_field(context, format, arguments, next);
    const std::string_view spec = accept(format, ":") != 0 ? read_until(format, "}") : "";
    if (accept(format, "}") == 0) fail("the format string lacks a '}}'");
    if (spec.empty()) {
      print(context, out, value);
    } else {
      write_field(context, out, value, read_brace_spec(spec, value.is_number()));
    }
  }
  return context.string(out);
}

}  // namespace ballast::jinja
