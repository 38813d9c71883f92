#pragma once

#include <string>
#include <vector>

#include "io/jinja/value.h"

namespace ballast::jinja {

enum class TokenType { data, output_begin, output_end, tag_begin, tag_end, name, string, number, symbol, end };

struct Token {
  TokenType type;
  int line;
  std::string text;  // a string's escapes are decoded
  Value number;
};

// Splits a template as Jinja does with trim_blocks and lstrip_blocks. The last token is `end`.
// If it throws a Problem, `line` is where.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace ballast::jinja
