#pragma once

#include <optional>
#include <string>

#include "io/jinja/context.h"

// Values as text, in the ways that Python writes them.
namespace ballast::jinja {

void print(Context& context, std::string& out, Value value);       // str()
void print_repr(Context& context, std::string& out, Value value);  // repr()
std::string_view to_text(Context& context, Value value);           // str()
Value join(Context& context, Items items, std::string_view separator);
Value escaped(Context& context, Value value);  // as HTML, unless it is markup already

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string_view> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};
Value to_json(Context& context, Value value, const JsonStyle& style);  // json.dumps()

Value percent_format(Context& context, std::string_view format, Value values);              // format % values
Value brace_format(Context& context, std::string_view format, const Arguments& arguments);  // format.format(...)

}  // namespace ballast::jinja
