#include "io/jinja/expression_parser.h"

namespace ballast::jinja {
namespace {

struct Infix {
  std::string_view word;
  Operator op;
  int precedence;
};

constexpr int comparing = 0;
constexpr int tightest = 4;
constexpr auto infixes = std::to_array<Infix>({
    {"==", Operator::equal, comparing},
    {"!=", Operator::not_equal, comparing},
    {"<", Operator::less, comparing},
    {"<=", Operator::less_equal, comparing},
    {">", Operator::greater, comparing},
    {">=", Operator::greater_equal, comparing},
    {"in", Operator::in, comparing},
    {"not", Operator::not_in, comparing},
    {"+", Operator::add, 1},
    {"-", Operator::subtract, 1},
    {"~", Operator::concatenate, 2},
    {"*", Operator::multiply, 3},
    {"/", Operator::divide, 3},
    {"//", Operator::floor_divide, 3},
    {"%", Operator::modulo, 3},
    {"**", Operator::power, tightest},
});

const Infix* infix_at(const Token& token, int lowest, int highest) {
  if (token.type != TokenType::symbol && token.type != TokenType::name) return nullptr;
  for (const Infix& infix : infixes) {
    if (infix.word == token.text && infix.precedence >= lowest && infix.precedence <= highest) return &infix;
  }
  return nullptr;
}

void check_depth(int depth) {
  if (depth > limits::syntax_depth) fail("the template is nested over {} levels deep", limits::syntax_depth);
}

}  // namespace

ExpressionParser::ExpressionParser(std::string_view source, std::vector<std::string>& variables, int& line)
    : line_(line), tokens_(tokenize(source, line)), variables_(variables) {
  for (const std::string& name : variables) indices_.emplace(name, static_cast<int>(indices_.size()));
}

ExpressionParser::Level::Level(ExpressionParser& parser) : depth_(parser.depth_) { check_depth(++depth_); }

const Token& ExpressionParser::next() {
  const Token& token = peek();
  line_ = token.line;
  ++at_;
  return token;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.type == TokenType::name || token.type == TokenType::symbol) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(std::string(1, '\'').append(word) += '\'');
}

const Token& ExpressionParser::expect(TokenType type, std::string_view description) {
  if (peek().type != type) unexpected(description);
  return next();
}

void ExpressionParser::unexpected(std::string_view wanted) {
  const Token& token = next();
  fail("expected {}, found '{}'", wanted, token.text.substr(0, 40));
}

bool ExpressionParser::more_before(std::string_view closing, bool first) {
  if (!first && !at(closing)) expect(",");
  return !accept(closing);
}

void ExpressionParser::adopt(Node& parent, Node child) {
  parent.height = std::max(parent.height, child.height + 1);
  parent.mentions |= child.mentions;
  check_depth(parent.height);
  parent.children.push_back(std::move(child));
}

Node ExpressionParser::constant(Value value) const {
  Node node = make(Op::constant);
  node.constant = value;
  return node;
}

Node ExpressionParser::variable() {
  const std::string& name = expect(TokenType::name, "a name").text;
  const auto [known, is_new] = indices_.emplace(name, static_cast<int>(variables_.size()));
  if (is_new) variables_.push_back(name);
  Node node = make(Op::variable);
  node.text = name;
  node.variable = known->second;
  if (node.variable <= kwargs_variable) node.mentions = 1U << node.variable;
  return node;
}

Node ExpressionParser::tuple(Node (ExpressionParser::*item)()) {
  Node first = (this->*item)();
  if (!at(",")) return first;
  Node node = make(Op::tuple, std::move(first));
  while (accept(",") && !at(")") && peek().type != TokenType::tag_end && peek().type != TokenType::output_end) {
    adopt(node, (this->*item)());
  }
  return node;
}

Node ExpressionParser::expression() {
  const Level level(*this);
  Node node = disjunction();
  while (accept("if")) {
    Node when = disjunction();
    Node otherwise = accept("else") ? expression() : constant(Value::undefined("an 'if' without 'else'"));
    node = make(Op::choice, std::move(when), std::move(node), std::move(otherwise));
  }
  return node;
}

Node ExpressionParser::disjunction() {
  Node node = conjunction();
  while (accept("or")) node = make(Op::either, std::move(node), conjunction());
  return node;
}

Node ExpressionParser::conjunction() {
  Node node = negation();
  while (accept("and")) node = make(Op::both, std::move(node), negation());
  return node;
}

Node ExpressionParser::negation() {
  const Level level(*this);
  return accept("not") ? make(Op::negation, negation()) : comparison();
}

Node ExpressionParser::comparison() {
  Node node = arithmetic(comparing + 1);
  bool first = true;
  while (const Infix* infix = infix_at(peek(), comparing, comparing)) {
    next();
    if (infix->op == Operator::not_in) expect("in");
    if (std::exchange(first, false)) node = make(Op::chain, std::move(node));
    adopt(node, make(Op::link, arithmetic(comparing + 1)));
    node.children.back().sign = infix->op;
  }
  return node;
}

Node ExpressionParser::arithmetic(int precedence) {
  Node node = unary(true);
  while (const Infix* infix = infix_at(peek(), precedence, tightest)) {
    next();
    node = make(Op::binary, std::move(node), arithmetic(infix->precedence + 1));
    node.sign = infix->op;
  }
  return node;
}

Node ExpressionParser::unary(bool with_filters) {
  const Level level(*this);
  Node node;
  if (at("-") || at("+")) {
    const Operator sign = next().text == "-" ? Operator::subtract : Operator::add;
    node = make(Op::sign, unary(false));
    node.sign = sign;
  } else {
    node = primary();
  }
  node = postfix(std::move(node));
  while (with_filters && (at("|") || at("is") || at("("))) {
    if (at("(")) {
      node = with_arguments(make(Op::call, std::move(node)));
    } else {
      node = next().text == "|" ? filter(std::move(node)) : test(std::move(node));
    }
  }
  return node;
}

Node ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(Value::boolean(true));
  if (accept("false") || accept("False")) return constant(Value::boolean(false));
  if (accept("none") || accept("None")) return constant(Value::none());
  if (peek().type == TokenType::name) return variable();
  if (peek().type == TokenType::number) return constant(next().number);
  if (peek().type != TokenType::string) return collection();
  Node node = make(Op::string);
  while (peek().type == TokenType::string) node.text += next().text;
  return node;
}

Node ExpressionParser::collection() {
  if (accept("(")) {
    Node node = at(")") ? make(Op::tuple) : tuple();
    expect(")");
    return node;
  }
  if (!at("[") && !at("{")) unexpected("an expression");
  const bool dict = next().text == "{";
  Node node = make(dict ? Op::dict : Op::list);
  while (more_before(dict ? "}" : "]", node.children.empty())) {
    adopt(node, expression());
    if (!dict) continue;
    expect(":");
    adopt(node, expression());
  }
  return node;
}

Node ExpressionParser::postfix(Node node) {
  while (true) {
    if (at("(")) {
      node = with_arguments(make(Op::call, std::move(node)));
    } else if (accept("[")) {
      node = subscript(std::move(node));
      expect("]");
    } else if (!accept(".")) {
      return node;
    } else if (peek().type == TokenType::number) {
      node = make(Op::subscript, std::move(node), constant(next().number));
    } else {
      node = make(Op::attribute, std::move(node));
      node.text = expect(TokenType::name, "a name after the dot").text;
    }
  }
}

Node ExpressionParser::subscript(Node object) {
  const auto bound = [&] { return at(":") || at("]") ? constant(Value::none()) : expression(); };
  Node start = at(":") ? bound() : tuple();
  if (!accept(":")) return make(Op::subscript, std::move(object), std::move(start));
  Node node = make(Op::slice, std::move(object), std::move(start), bound());
  adopt(node, accept(":") ? bound() : constant(Value::none()));
  return node;
}

Node ExpressionParser::filter(Node subject) {
  Node node = make(Op::filter, std::move(subject));
  node.text = expect(TokenType::name, "a filter's name").text;
  node.builtin = find_filter(node.text);
  if (at("(")) return with_arguments(std::move(node));
  return node;
}

Node ExpressionParser::test(Node subject) {
  const bool negated = accept("not");
  Node node = make(Op::test, std::move(subject));
  node.text = expect(TokenType::name, "a test's name").text;
  node.builtin = find_test(node.text);
  const TokenType type = peek().type;
  const bool word = type == TokenType::name && !at("else") && !at("or") && !at("and");
  if (at("(")) {
    node = with_arguments(std::move(node));
  } else if (word || type == TokenType::string || type == TokenType::number || at("[") || at("{")) {
    adopt(node, postfix(primary()));
  }
  if (negated) return make(Op::negation, std::move(node));
  return node;
}

Node ExpressionParser::with_arguments(Node node) {
  expect("(");
  for (bool after_named = false; more_before(")", node.children.size() == 1);) {
    if (at("*") || at("**")) {
      const Op op = next().text == "*" ? Op::spread : Op::spread_named;
      adopt(node, make(op, expression()));
    } else if (peek().type == TokenType::name && at("=", 1)) {
      const std::string& name = next().text;
      next();
      adopt(node, make(Op::named, expression()));
      node.children.back().text = name;
      after_named = true;
    } else {
      if (after_named) fail("an argument without a name follows one with a name");
      adopt(node, expression());
    }
  }
  return node;
}

}  // namespace ballast::jinja
