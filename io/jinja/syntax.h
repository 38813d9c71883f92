#pragma once

#include <ctime>
#include <string>
#include <vector>

#include "io/jinja/builtins.h"
#include "io/jinja/operators.h"

// The syntax tree of a template, and the parser that builds it.
namespace ballast::jinja {

// The kinds of node, each with its children.
enum class Op : uint8_t {
  nothing,  // a part that was left out

  constant,
  string,
  variable,
  list,          // items...
  tuple,         // items...
  dict,          // key, value...
  attribute,     // object
  subscript,     // object, key
  slice,         // object, start, stop, step
  call,          // function, arguments...
  filter,        // subject, arguments...
  test,          // subject, arguments...
  named,         // value: an argument or a parameter with a name
  spread,        // list: *arguments
  spread_named,  // dict: **arguments
  binary,        // left, right
  chain,         // first, link...: a < b < c
  link,          // right
  both,          // left, right
  either,        // left, right
  negation,      // operand
  sign,          // operand
  choice,        // condition, if true, if false
  capture,       // block: the text that it writes
  macro,         // body, parameters...

  block,   // statements...
  scope,   // block, assignments...
  output,  // expression
  assign,  // target, expression
  branch,  // condition, block... and perhaps a last block
  loop,    // target, items, condition, body, else
  break_loop,
  continue_loop,
  generation,  // block
};

struct Node {
  Op op = Op::nothing;
  Operator sign = Operator::add;  // of binary, link and sign
  bool recursive = false;         // of loop
  unsigned mentions = 0;          // a bit for each Reserved variable that is named within
  int line = 0;
  int height = 1;
  int variable = 0;  // of variable, and of a parameter: an index into Program::variables
  std::string text;  // a string, or a name
  Value constant;
  const Builtin* builtin = nullptr;
  std::vector<Node> children;

  const Node& operator[](size_t child) const { return children[child]; }
  std::span<const Node> from(size_t child) const { return std::span(children).subspan(child); }
};

// The variables that Jinja sets itself.
enum Reserved : int { loop_variable, caller_variable, varargs_variable, kwargs_variable };

struct Program {
  std::string origin;
  std::time_t now = 0;
  std::vector<std::string> variables{"loop", "caller", "varargs", "kwargs"};
  bool marks_generation = false;
  Node root;
};

// Fills in what the source says. If it throws a Problem, `line` is where.
void parse(std::string_view source, Program& program, int& line);

}  // namespace ballast::jinja
