#pragma once

#include <fmt/base.h>

#include <stdexcept>

namespace ballast::jinja {

// Something that is wrong with a template or its input. Template adds the origin and the line.
struct Problem : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void throw_problem(fmt::string_view format, fmt::format_args arguments);

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> format, const Args&... arguments) {
  throw_problem(format.get(), fmt::make_format_args(arguments...));
}

}  // namespace ballast::jinja
