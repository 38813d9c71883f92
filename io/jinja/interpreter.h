#pragma once

#include "io/jinja/syntax.h"
#include "io/jinja/template.h"

namespace ballast::jinja {

// Runs a program once. A Problem that it throws is at line().
class Interpreter {
 public:
  // `globals` has a value for each of the program's variables, absent where it isn't set.
  Interpreter(Context& context, std::span<Value> globals) : context_(context), globals_(globals) {}
  Rendered run(const Program& program);
  int line() const { return line_; }

 private:
  class Loop;
  class Macro;
  enum class Flow { onward, break_loop, continue_loop };

  struct Binding {
    int variable;
    Value value;
    Binding* next;
  };
  struct Scope {  // null stands for the top level
    Scope* parent;
    Binding* first = nullptr;
  };
  struct MarkedText {  // captured with generation blocks in it, which count once it is written
    std::string_view text;
    std::vector<Span> generation;
    int line;
    bool written = false;
  };

  Scope* inside(Scope* parent) { return context_.make<Scope>(Scope{parent}); }
  Value lookup(const Node& variable, const Scope* scope);
  void bind(int variable, Value value, Scope* scope);
  void assign(const Node& target, Value value, Scope* scope);

  Flow execute(const Node& node, Scope* scope);
  Flow branch(const Node& node, Scope* scope);
  Flow loop(const Node& node, Value items, Scope* scope, size_t depth);
  void generation(const Node& node, Scope* scope);
  void write(Value value);
  Value take_output(size_t start, size_t first_span);
  template <typename Action>
  Value capture(const Action& action);

  Value evaluate(const Node& node, Scope* scope);
  Value compute(const Node& node, Scope* scope);
  Value collection(const Node& node, Scope* scope);
  Value chain(const Node& node, Scope* scope);
  Value call(const Node& node, Scope* scope);
  Arguments arguments(const Node& node, Scope* scope);

  Context& context_;
  std::span<Value> globals_;
  Rendered out_;
  std::vector<MarkedText> marked_;
  int line_ = 1;
};

}  // namespace ballast::jinja
