#pragma once

#include <cstddef>
#include <ctime>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.h"

namespace ballast::jinja {

struct Span {  // in bytes from the start of a text, without `end`
  size_t begin;
  size_t end;
};

struct Rendered {
  std::string text;
  std::vector<Span> generation;  // what the {% generation %} blocks wrote: in order, and without overlaps
};

// What strftime_now() reports unless told otherwise, so that training data doesn't depend on the day it is made:
// 26 July 2024, 00:00 UTC, the date that Llama 3's templates fall back on.
inline constexpr std::time_t default_now = 1'721'952'000;

struct Program;

// A chat template, in the Jinja that transformers renders. Cheap to copy.
//
// What isn't implemented is refused by name: tags that load other templates, integers beyond 64 bits, and a few filters
// and methods that chat templates don't use. io/jinja/limits.h bounds a template's size, nesting, work and output.
class Template {
 public:
  // Throws an InputError that gives `origin` and the line. strftime_now() formats `now`, in UTC.
  Template(std::string_view source, std::string origin, std::time_t now = default_now);

  // `variables` is an object. transformers always sets messages, tools, documents (both null if there are none),
  // add_generation_prompt and the special tokens. Thread-safe. Throws an InputError that gives the origin and the line.
  Rendered render(const Json& variables) const;

  bool marks_generation() const;  // whether it has a {% generation %} block

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace ballast::jinja
