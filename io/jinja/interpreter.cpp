#include "io/jinja/interpreter.h"

#include "io/jinja/printing.h"

namespace ballast::jinja {

template <typename Action>
Value Interpreter::capture(const Action& action) {
  const size_t start = out_.text.size();
  const size_t first_span = out_.generation.size();
  action();
  return take_output(start, first_span);
}

// The `loop` variable. A loop's condition may read what its body sets, so an item is tested only when it is needed.
class Interpreter::Loop final : public Object {
 public:
  Loop(Interpreter& interpreter, const Node& node, Items items, Scope* scope, size_t depth)
      : interpreter_(interpreter), node_(node), scope_(scope), depth_(depth), passed_(interpreter.context_) {
    (node[2].op == Op::nothing ? items_ : untested_) = items;
    if (!untested_.empty()) test_scope_ = interpreter.inside(scope);
  }

  Value advance() { return item(++index_); }  // absent at the end

  std::string_view type_name() const override { return "loop"; }
  bool callable() const override { return true; }

  Value call(Context&, const Arguments& arguments) override {
    if (!node_.recursive || arguments.positional.size() != 1)
      fail("only a recursive loop can be called, with one list");
    return interpreter_.capture([&] { interpreter_.loop(node_, arguments.positional[0], scope_, depth_ + 1); });
  }

  Value attribute(Context& context, std::string_view name) override {
    static constexpr auto methods = std::to_array<Builtin>({{"cycle", "*", cycle}, {"changed", "*", changed}});
    if (name == "index0") return Value::count(index_);
    if (name == "index") return Value::count(index_ + 1);
    if (name == "first") return Value::boolean(index_ == 0);
    if (name == "last") return Value::boolean(item(index_ + 1).is(Kind::absent));
    if (name == "length") return Value::count(size());
    if (name == "revindex") return Value::count(size() - index_);
    if (name == "revindex0") return Value::count(size() - index_ - 1);
    if (name == "previtem" && index_ > 0) return item(index_ - 1).otherwise(Value::undefined(name));
    if (name == "nextitem") return item(index_ + 1).otherwise(Value::undefined(name));
    if (name == "depth") return Value::count(depth_ + 1);
    if (name == "depth0") return Value::count(depth_);
    const Builtin* method = find_builtin(methods, name);
    return method != nullptr ? as_function(context, *method, Value::object(this)) : Value::undefined(name);
  }

 private:
  Value item(size_t index) {
    while (index >= items_.size() && !untested_.empty()) {
      const Value candidate = untested_.front();
      untested_ = untested_.subspan(1);
      interpreter_.assign(node_[0], candidate, test_scope_);
      if (interpreter_.evaluate(node_[2], test_scope_).truthy()) passed_.add(candidate);
      items_ = passed_.all();
    }
    return index < items_.size() ? items_[index] : Value();
  }

  size_t size() {
    item(items_.size() + untested_.size());
    return items_.size();
  }

  static Value cycle(const Call& call) {
    const Items choices = call.arguments.positional;
    if (choices.empty()) fail("'cycle' needs at least one item");
    return choices[static_cast<Loop&>(call.self.as_object()).index_ % choices.size()];
  }

  static Value changed(const Call& call) {
    const Value now = Value::list(call.arguments.positional);
    return Value::boolean(
        !equal(call.context, std::exchange(static_cast<Loop&>(call.self.as_object()).seen_, now), now));
  }

  Interpreter& interpreter_;
  const Node& node_;
  Scope* scope_;
  Scope* test_scope_ = nullptr;
  size_t depth_;
  Builder<Value> passed_;
  Items items_;
  Items untested_;
  size_t index_ = SIZE_MAX;  // wraps to the first
  Value seen_;
};

class Interpreter::Macro final : public Object {
 public:
  Macro(Interpreter& interpreter, const Node& node, Scope* scope)
      : interpreter_(interpreter), node_(node), scope_(scope) {}
  std::string_view type_name() const override { return "macro"; }
  bool callable() const override { return true; }

  Value attribute(Context&, std::string_view name) override {
    return name == "name" ? Value::string(node_.text) : Value::undefined(name);
  }

  Value call(Context& context, const Arguments& arguments) override {
    Scope* scope = interpreter_.inside(scope_);
    bind_extras(context, arguments, scope);
    const auto parameters = node_.from(1);
    const auto given = [&](size_t at) {
      if (at < arguments.positional.size()) return arguments.positional[at];
      const Entry* entry = find_entry(context, arguments.named, Value::string(parameters[at].text));
      return entry != nullptr ? entry->value : Value();
    };
    for (size_t at = 0; at < parameters.size(); ++at) {
      interpreter_.bind(parameters[at].variable, given(at).otherwise(Value::undefined(parameters[at].text)), scope);
    }
    for (size_t at = 0; at < parameters.size(); ++at) {
      if (parameters[at].children.empty() || !given(at).is(Kind::absent)) continue;
      interpreter_.bind(parameters[at].variable, interpreter_.evaluate(parameters[at][0], scope), scope);
    }
    return interpreter_.capture([&] { interpreter_.execute(node_[0], scope); });
  }

 private:
  bool uses(Reserved variable) const { return (node_[0].mentions & (1U << variable)) != 0; }

  // Arguments that match no parameter are allowed only if the body names the variable that collects them.
  void bind_extras(Context& context, const Arguments& arguments, Scope* scope) {
    const size_t in_order = std::min(arguments.positional.size(), node_.from(1).size());
    const auto by_name = node_.from(1 + in_order);
    Value caller = Value::undefined("caller");
    Builder<Entry> extra(context);
    for (const Entry& entry : arguments.named) {
      context.spend(by_name.size());
      if (std::ranges::find(by_name, entry.key.text(), &Node::text) != by_name.end()) continue;
      if (entry.key.text() == "caller" && uses(caller_variable)) {
        caller = entry.value;
      } else {
        if (!uses(kwargs_variable)) fail("the macro '{}' has no parameter left for '{}'", node_.text, entry.key.text());
        extra.add(entry);
      }
    }
    const Items rest = arguments.positional.subspan(in_order);
    if (!rest.empty() && !uses(varargs_variable))
      fail("the macro '{}' takes {} arguments at most", node_.text, in_order);
    if (uses(caller_variable)) interpreter_.bind(caller_variable, caller, scope);
    if (uses(varargs_variable)) interpreter_.bind(varargs_variable, Value::list(rest, Kind::tuple), scope);
    if (uses(kwargs_variable)) interpreter_.bind(kwargs_variable, Value::dict(extra.all()), scope);
  }

  Interpreter& interpreter_;
  const Node& node_;
  Scope* scope_;
};

Rendered Interpreter::run(const Program& program) {
  out_.text.reserve(2048);
  execute(program.root, nullptr);
  for (const MarkedText& marked : marked_) {
    line_ = marked.line;
    if (!marked.written)
      fail("text with a generation block is changed or dropped before it is written, so its place is lost");
  }
  return std::move(out_);
}

Value Interpreter::lookup(const Node& variable, const Scope* scope) {
  size_t passed = 0;
  Value found;
  for (; scope != nullptr && found.is(Kind::absent); scope = scope->parent, ++passed) {
    const Binding* binding = scope->first;
    for (; binding != nullptr && binding->variable != variable.variable; binding = binding->next) ++passed;
    if (binding != nullptr) found = binding->value;
  }
  context_.spend(passed / 8);
  return found.otherwise(globals_[variable.variable]).otherwise(Value::undefined(variable.text));
}

void Interpreter::bind(int variable, Value value, Scope* scope) {
  if (scope == nullptr) {
    globals_[variable] = value;
    return;
  }
  size_t passed = 0;
  Binding* binding = scope->first;
  for (; binding != nullptr && binding->variable != variable; binding = binding->next) ++passed;
  context_.spend(1 + passed / 8);
  if (binding != nullptr) {
    binding->value = value;
  } else {
    scope->first = context_.make<Binding>(Binding{variable, value, scope->first});
  }
}

void Interpreter::assign(const Node& target, Value value, Scope* scope) {
  if (target.op == Op::variable) {
    bind(target.variable, value, scope);
  } else if (target.op == Op::attribute) {
    auto* space = object_if<Namespace>(lookup(target[0], scope));
    if (space == nullptr) fail("'{}' isn't a namespace, so its '{}' can't be set", target[0].text, target.text);
    set_entry(context_, space->entries, Value::string(target.text), value);
  } else {
    const Context::Level level(context_);
    const Items items = iterate(context_, value);
    if (items.size() != target.children.size())
      fail("can't unpack {} values into {} names", items.size(), target.children.size());
    for (size_t at = 0; at < items.size(); ++at) assign(target[at], items[at], scope);
  }
}

Interpreter::Flow Interpreter::execute(const Node& node, Scope* scope) {
  const Context::Level level(context_);
  line_ = node.line;
  switch (node.op) {
    case Op::block:
      for (const Node& statement : node.children) {
        if (const Flow flow = execute(statement, scope); flow != Flow::onward) return flow;
      }
      break;
    case Op::output:
      write(evaluate(node[0], scope));
      break;
    case Op::assign:
      assign(node[0], evaluate(node[1], scope), scope);
      break;
    case Op::branch:
      return branch(node, scope);
    case Op::loop:
      return loop(node, evaluate(node[1], scope), scope, 0);
    case Op::scope: {
      Scope* inner = inside(scope);
      for (const Node& assignment : node.from(1)) assign(assignment[0], evaluate(assignment[1], scope), inner);
      return execute(node[0], inner);
    }
    case Op::generation:
      generation(node, scope);
      break;
    default:
      return node.op == Op::break_loop ? Flow::break_loop : Flow::continue_loop;
  }
  return Flow::onward;
}

Interpreter::Flow Interpreter::branch(const Node& node, Scope* scope) {
  for (size_t at = 0; at < node.children.size(); at += 2) {
    if (at + 1 == node.children.size()) return execute(node[at], scope);
    if (evaluate(node[at], scope).truthy()) return execute(node[at + 1], scope);
  }
  return Flow::onward;
}

Interpreter::Flow Interpreter::loop(const Node& node, Value items, Scope* scope, size_t depth) {
  auto* state = context_.make<Loop>(*this, node, iterate(context_, items), scope, depth);
  Scope* inner = inside(scope);
  bool finished_once = false;  // Jinja runs the `else` unless some pass reaches the end of the body
  for (Value item = state->advance(); !item.is(Kind::absent); item = state->advance()) {
    for (Binding* binding = inner->first; binding != nullptr; binding = binding->next) {
      context_.spend(1);
      binding->value = {};
    }
    bind(loop_variable, Value::object(state), inner);
    assign(node[0], item, inner);
    const Flow flow = execute(node[3], inner);
    if (flow == Flow::break_loop) break;
    finished_once |= flow == Flow::onward;
  }
  return finished_once ? Flow::onward : execute(node[4], inside(scope));
}

void Interpreter::generation(const Node& node, Scope* scope) {
  const size_t start = out_.text.size();
  const size_t spans = out_.generation.size();
  execute(node[0], inside(scope));
  out_.generation.resize(spans);  // this block covers any within it
  out_.generation.push_back({start, out_.text.size()});
}

void Interpreter::write(Value value) {
  const size_t start = out_.text.size();
  print(context_, out_.text, value);
  if (!value.is(Kind::string)) return;
  context_.spend(marked_.size() / 8);
  for (MarkedText& marked : marked_) {
    if (marked.text.data() != value.text().data() || marked.text.size() != value.text().size()) continue;
    context_.spend(8 * marked.generation.size());
    for (const Span& span : marked.generation) out_.generation.push_back({start + span.begin, start + span.end});
    marked.written = true;
  }
}

Value Interpreter::take_output(size_t start, size_t first_span) {
  const std::string_view text = context_.string(std::string_view(out_.text).substr(start)).text();
  if (first_span < out_.generation.size() && !text.empty()) {
    MarkedText& marked = marked_.emplace_back(MarkedText{text, {}, line_});
    for (const Span& span : std::span(out_.generation).subspan(first_span)) {
      marked.generation.push_back({span.begin - start, span.end - start});
    }
  }
  out_.text.resize(start);
  out_.generation.resize(first_span);
  return Value::string(text);
}

// The leaves of an expression are most of it, and are worth a short cut.
inline Value Interpreter::evaluate(const Node& node, Scope* scope) {
  context_.spend(1);
  if (node.op == Op::string) return Value::string(node.text);
  if (node.op == Op::constant) return node.constant;
  return node.op == Op::variable ? lookup(node, scope) : compute(node, scope);
}

Value Interpreter::compute(const Node& node, Scope* scope) {
  const Context::Level level(context_);
  switch (node.op) {
    case Op::list:
    case Op::tuple:
    case Op::dict:
      return collection(node, scope);
    case Op::macro:
      return Value::object(context_.make<Macro>(*this, node, scope));
    case Op::capture:
      return capture([&] { execute(node[0], inside(scope)); });
    case Op::chain:
      return chain(node, scope);
    case Op::call:
    case Op::filter:
    case Op::test:
      return call(node, scope);
    default:
      break;
  }
  const Value first = evaluate(node[0], scope);
  line_ = node.line;
  switch (node.op) {
    case Op::attribute:
      return attribute(context_, first, node.text);
    case Op::subscript:
      return subscript(context_, first, evaluate(node[1], scope));
    case Op::slice: {
      const std::array bounds{evaluate(node[1], scope), evaluate(node[2], scope), evaluate(node[3], scope)};
      return slice(context_, first, bounds[0], bounds[1], bounds[2]);
    }
    case Op::binary:
      return apply(context_, node.sign, first, evaluate(node[1], scope));
    case Op::both:
    case Op::either:
      return first.truthy() == (node.op == Op::either) ? first : evaluate(node[1], scope);
    case Op::negation:
      return Value::boolean(!first.truthy());
    case Op::sign:
      if (!first.is_number()) first.expected("a number");
      return apply(context_, Operator::multiply, first, Value::integer(node.sign == Operator::add ? 1 : -1));
    default:
      return evaluate(node[first.truthy() ? 1 : 2], scope);
  }
}

Value Interpreter::collection(const Node& node, Scope* scope) {
  if (node.op == Op::dict) {
    Builder<Entry> entries(context_, node.children.size() / 2);
    for (size_t at = 0; at < node.children.size(); at += 2) {
      const Value key = evaluate(node[at], scope);
      set_entry(context_, entries, key, evaluate(node[at + 1], scope));
    }
    return Value::dict(entries.all());
  }
  Builder<Value> items(context_, node.children.size());
  for (const Node& item : node.children) items.add(evaluate(item, scope));
  return Value::list(items.all(), node.op == Op::list ? Kind::list : Kind::tuple);
}

Value Interpreter::chain(const Node& node, Scope* scope) {
  Value left = evaluate(node[0], scope);
  for (const Node& link : node.from(1)) {
    const Value right = evaluate(link[0], scope);
    line_ = link.line;
    if (!apply(context_, link.sign, left, right).truthy()) return Value::boolean(false);
    left = right;
  }
  return Value::boolean(true);
}

Value Interpreter::call(const Node& node, Scope* scope) {
  const Value first = evaluate(node[0], scope);
  const Arguments given = node.children.size() > 1 ? arguments(node, scope) : Arguments();
  line_ = node.line;
  if (node.op != Op::call) {
    if (node.builtin == nullptr) unknown(node.op == Op::filter ? "filter" : "test", node.text);
    return (*node.builtin)(context_, first, given);
  }
  if (first.is(Kind::undefined)) unknown(node[0].op == Op::attribute ? "method" : "function", first.text());
  if (!first.is(Kind::object)) first.expected("a macro or a function to call");
  const Value result = first.as_object().call(context_, given);
  line_ = node.line;
  return result;
}

Arguments Interpreter::arguments(const Node& node, Scope* scope) {
  Builder<Value> positional(context_, node.children.size() - 1);
  Builder<Entry> named(context_);
  const auto add_named = [&](std::string_view name, Value value) {
    if (find_entry(context_, named.all(), Value::string(name)) != nullptr)
      fail("the argument '{}' is given twice", name);
    named.add({Value::string(name), value});
  };
  for (const Node& argument : node.from(1)) {
    if (argument.op == Op::named) {
      add_named(argument.text, evaluate(argument[0], scope));
    } else if (argument.op == Op::spread) {
      for (const Value item : iterate(context_, evaluate(argument[0], scope))) positional.add(item);
    } else if (argument.op == Op::spread_named) {
      const Value dict = evaluate(argument[0], scope);
      if (!dict.is(Kind::dict)) dict.expected("a dict after **");
      for (const auto& [key, value] : dict.entries()) add_named(key.as_string(), value);
    } else {
      positional.add(evaluate(argument, scope));
    }
  }
  return {positional.all(), named.all()};
}

}  // namespace ballast::jinja
