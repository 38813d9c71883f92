#pragma once

#include <unordered_map>

#include "io/jinja/lexer.h"
#include "io/jinja/syntax.h"

namespace ballast::jinja {

// Reads tokens, and makes expressions of them by Jinja's rules of precedence.
class ExpressionParser {
 public:
  ExpressionParser(std::string_view source, std::vector<std::string>& variables, int& line);

 protected:
  // Counts one level of recursion for as long as it lives.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --depth_; }

   private:
    int& depth_;
  };

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
  const Token& next();
  bool at(std::string_view word, size_t ahead = 0) const;  // a name or a symbol
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const Token& expect(TokenType type, std::string_view description);
  [[noreturn]] void unexpected(std::string_view wanted);
  bool more_before(std::string_view closing, bool first);  // steps through a list with commas, and past its end

  template <typename... Children>
  Node make(Op op, Children... children) const {
    Node node{.op = op, .line = line_};
    (adopt(node, std::move(children)), ...);
    return node;
  }
  static void adopt(Node& parent, Node child);

  Node variable();
  Node expression();
  Node disjunction();  // an expression without `if`
  Node tuple(Node (ExpressionParser::*item)() = &ExpressionParser::expression);
  Node condition() { return tuple(&ExpressionParser::disjunction); }
  Node target() { return tuple(&ExpressionParser::primary); }
  Node filter(Node subject);

 private:
  Node conjunction();
  Node negation();
  Node comparison();
  Node arithmetic(int precedence);
  Node unary(bool with_filters);
  Node primary();
  Node collection();
  Node postfix(Node node);
  Node subscript(Node object);
  Node test(Node subject);
  Node with_arguments(Node node);
  Node constant(Value value) const;

  int& line_;
  std::vector<Token> tokens_;
  std::vector<std::string>& variables_;
  std::unordered_map<std::string, int> indices_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace ballast::jinja
