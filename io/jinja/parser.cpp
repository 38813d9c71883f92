// Reads a template's tags.
#include "io/jinja/expression_parser.h"

namespace ballast::jinja {
namespace {

class Parser : public ExpressionParser {
 public:
  Parser(std::string_view source, Program& program, int& line)
      : ExpressionParser(source, program.variables, line), program_(program), line_(line) {}

  // Reads up to a tag that starts with one of `ends`, and stops at that word.
  Node statements(std::initializer_list<std::string_view> ends) {
    const Level level(*this);
    Node block = make(Op::block);
    while (peek().type != TokenType::end) {
      const Token& token = next();
      if (token.type == TokenType::data) {
        Node data = make(Op::string);
        data.text = token.text;
        adopt(block, make(Op::output, std::move(data)));
      } else if (token.type == TokenType::output_begin) {
        adopt(block, make(Op::output, tuple()));
        expect(TokenType::output_end, "'}}'");
      } else if (std::ranges::any_of(ends, [&](std::string_view end) { return at(end); })) {
        return block;
      } else {
        adopt(block, tag());
        expect(TokenType::tag_end, "'%}'");
      }
      block.children.back().line = token.line;
    }
    line_ = block.line;
    if (ends.size() != 0) fail("this block lacks its '{}'", *ends.begin());
    return block;
  }

 private:
  Node body(std::initializer_list<std::string_view> ends) {
    accept(":");
    expect(TokenType::tag_end, "'%}'");
    return statements(ends);
  }

  Node body_until(std::string_view end) {
    Node block = body({end});
    next();
    return block;
  }

  Node tag() {
    const std::string& name = expect(TokenType::name, "a tag's name").text;
    if (name == "if") return branch();
    if (name == "for") return loop();
    if (name == "set") return assignment();
    if (name == "macro") return macro_definition();
    if (name == "call") return call_block();
    if (name == "with") return with_block();
    if (name == "filter") return make(Op::output, filtered_block(true, "endfilter"));
    if (name == "print") return make(Op::output, expression());
    if (name == "break") return make(Op::break_loop);
    if (name == "continue") return make(Op::continue_loop);
    if (name == "generation") {
      program_.marks_generation = true;
      return make(Op::generation, body_until("endgeneration"));
    }
    if (name.starts_with("end") || name == "else" || name == "elif")
      fail("'{}' doesn't match the block that is open", name);
    unknown("tag", name);
  }

  Node branch() {
    Node node = make(Op::branch);
    do {
      adopt(node, condition());
      adopt(node, body({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (next().text == "else") adopt(node, body_until("endif"));
    return node;
  }

  static void check_target(const Node& node) {
    if (node.op != Op::variable && node.op != Op::tuple) fail("only names can be assigned to");
    for (const Node& child : node.children) check_target(child);
  }

  Node names() {
    Node node = target();
    check_target(node);
    return node;
  }

  Node loop() {
    Node node = make(Op::loop, names());
    expect("in");
    adopt(node, condition());
    adopt(node, accept("if") ? expression() : Node());
    node.recursive = accept("recursive");
    adopt(node, body({"endfor", "else"}));
    adopt(node, next().text == "else" ? body_until("endfor") : make(Op::block));
    return node;
  }

  Node assignment() {
    Node where = at(".", 1) ? make(Op::attribute, variable()) : names();
    if (where.op == Op::attribute) {
      next();
      where.text = expect(TokenType::name, "a name after the dot").text;
    }
    return make(Op::assign, std::move(where), accept("=") ? tuple() : filtered_block(false, "endset"));
  }

  // The filters stand before the block that they apply to, so it is put in afterwards.
  Node filtered_block(bool starts_with_filter, std::string_view end) {
    Node node = make(Op::capture);
    while (std::exchange(starts_with_filter, false) || accept("|")) node = filter(std::move(node));
    fill_capture(node, body_until(end));
    return node;
  }

  static void fill_capture(Node& node, Node block) {
    node.mentions |= block.mentions;
    node.height += block.height;
    if (node.op == Op::capture) {
      node.children.push_back(std::move(block));
    } else {
      fill_capture(node.children.front(), std::move(block));
    }
  }

  std::vector<Node> parameters() {
    std::vector<Node> found;
    expect("(");
    while (more_before(")", found.empty())) {
      Node parameter = variable();
      parameter.op = Op::named;
      if (accept("=")) {
        adopt(parameter, expression());
      } else if (!found.empty() && !found.back().children.empty()) {
        fail("a parameter without a default follows one with a default");
      }
      found.push_back(std::move(parameter));
    }
    return found;
  }

  Node macro(std::string_view name, std::vector<Node> signature, std::string_view end) {
    Node node = make(Op::macro, body_until(end));
    node.text = name;
    for (Node& parameter : signature) {
      node.children.front().mentions &= ~(parameter.variable <= kwargs_variable ? 1U << parameter.variable : 0U);
      adopt(node, std::move(parameter));
    }
    return node;
  }

  Node macro_definition() {
    Node name = variable();
    Node function = macro(name.text, parameters(), "endmacro");
    return make(Op::assign, std::move(name), std::move(function));
  }

  Node call_block() {
    std::vector<Node> signature = at("(") ? parameters() : std::vector<Node>();
    Node call = expression();
    if (call.op != Op::call) fail("'call' needs a macro's call");
    adopt(call, make(Op::named, macro("caller", std::move(signature), "endcall")));
    call.children.back().text = "caller";
    return make(Op::output, std::move(call));
  }

  Node with_block() {
    std::vector<Node> assignments;
    while (peek().type != TokenType::tag_end) {
      if (!assignments.empty()) expect(",");
      Node where = names();
      expect("=");
      assignments.push_back(make(Op::assign, std::move(where), expression()));
    }
    Node node = make(Op::scope, body_until("endwith"));
    for (Node& assignment : assignments) adopt(node, std::move(assignment));
    return node;
  }

  Program& program_;
  int& line_;
};

// Refuses what can never run. As in Jinja, an unknown filter or test under a condition is an error only when reached.
void check(const Node& node, bool conditional, bool in_loop, int& line) {
  line = node.line;
  if ((node.op == Op::filter || node.op == Op::test) && node.builtin == nullptr && !conditional) {
    unknown(node.op == Op::filter ? "filter" : "test", node.text);
  }
  if ((node.op == Op::break_loop || node.op == Op::continue_loop) && !in_loop) {
    fail(
        "'break' and 'continue' must stand directly in a loop, not outside one or in a macro, set, filter or "
        "generation block");
  }
  conditional |= node.op == Op::branch || node.op == Op::choice;
  if (node.op == Op::macro || node.op == Op::generation || node.op == Op::capture || node.recursive) in_loop = false;
  for (const Node& child : node.children) {
    check(child, conditional, in_loop || (node.op == Op::loop && &child == &node[3]), line);
  }
}

}  // namespace

void parse(std::string_view source, Program& program, int& line) {
  line = 1;
  if (source.size() > limits::source_bytes) fail("the template is over {} MiB long", limits::source_bytes >> 20);
  program.root = Parser(source, program, line).statements({});
  check(program.root, false, false, line);
}

}  // namespace ballast::jinja
