#include "io/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "io/jinja/problem.h"
#include "io/jinja/text.h"

namespace ballast::jinja {
namespace {

constexpr size_t npos = std::string_view::npos;

bool accept(std::string_view& rest, std::string_view wanted) {
  if (!rest.starts_with(wanted)) return false;
  rest.remove_prefix(wanted.size());
  return true;
}

bool is_digit(char c, int base) {
  int digit = 0;
  return std::from_chars(&c, &c + 1, digit, base).ec == std::errc();
}

// Jinja reads every kind of line ending as \n, and drops the last one.
std::string normalised(std::string_view source) {
  std::string out;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) out += source[at] == '\r' ? '\n' : source[at];
  }
  if (out.ends_with('\n')) out.pop_back();
  return out;
}

// Removes the end of a tag, and the white space that it trims.
bool accept_end(std::string_view& rest, std::string_view end) {
  if (rest.starts_with('-') && rest.substr(1).starts_with(end)) {
    rest = text::strip_left(rest.substr(3));
    return true;
  }
  if (end == "}}") return accept(rest, end);
  if (rest.starts_with('+') && rest.substr(1).starts_with(end)) {
    rest.remove_prefix(3);
    return true;
  }
  if (!accept(rest, end)) return false;
  accept(rest, "\n");
  return true;
}

char32_t read_code(std::string_view& rest, size_t digits, int base) {
  uint32_t code = 0;
  const std::string_view field = rest.substr(0, digits);
  const size_t size = std::from_chars(field.data(), field.data() + field.size(), code, base).ptr - field.data();
  if ((base == 16 && size != digits) || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
    fail("an escape in a string doesn't stand for a character");
  }
  rest.remove_prefix(size);
  return code;
}

// Reads what follows a backslash, as Python does.
void read_escape(std::string_view& rest, std::string& out) {
  if (rest.empty() || accept(rest, "\n")) return;
  const char letter = rest.front();
  if (letter == 'N') fail("the escape \\N isn't supported");
  if (const size_t named = std::string_view("\\'\"abfnrtv").find(letter); named != npos) {
    out += "\\'\"\a\b\f\n\r\t\v"[named];
    rest.remove_prefix(1);
  } else if (const size_t width = std::string_view("xuU").find(letter); width != npos) {
    rest.remove_prefix(1);
    text::put(out, read_code(rest, size_t{2} << width, 16));
  } else if (is_digit(letter, 8)) {
    text::put(out, read_code(rest, 3, 8));
  } else if (static_cast<unsigned char>(letter) >= 0x80) {
    text::put_escape(out, text::take(rest));
  } else {
    out += '\\';
  }
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Token> run() {
    if (const size_t valid = text::valid_bytes(source_); valid != source_.size()) {
      rest_.remove_prefix(valid);
      count_lines();
      fail("the text isn't UTF-8");
    }
    while (!rest_.empty()) read_data_and_tag();
    add(TokenType::end, "");
    return std::move(tokens_);
  }

 private:
  size_t offset() const { return source_.size() - rest_.size(); }

  void count_lines() {
    for (; counted_ < offset(); ++counted_) line_ += source_[counted_] == '\n' ? 1 : 0;
  }

  void add(TokenType type, std::string_view text, Value number = {}) {
    tokens_.push_back({type, line_, std::string(text), number});
  }

  // Takes the text before the tag that starts `size` bytes on, less what that tag trims, and the tag's opening.
  void read_data(size_t size) {
    std::string_view data = rest_.substr(0, size);
    const bool starts_line = offset() == 0 || source_[offset() - 1] == '\n';
    const bool output = rest_[size + 1] == '{';
    rest_.remove_prefix(size + 2);
    if (accept(rest_, "-")) {
      data = text::strip_right(data);
    } else if (!accept(rest_, "+") && !output) {
      const size_t last_line = data.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && text::strip_left(data.substr(last_line)).empty())
        data = data.substr(0, last_line);
    }
    if (!data.empty()) add(TokenType::data, data);
    count_lines();
  }

  void read_data_and_tag() {
    count_lines();
    size_t at = rest_.find('{');
    while (at != npos && rest_.substr(at + 1, 1).find_first_of("{%#") == npos) at = rest_.find('{', at + 1);
    if (at == npos) {
      add(TokenType::data, rest_);
      rest_ = {};
      return;
    }
    const char kind = rest_[at + 1];
    read_data(at);
    if (kind == '#') {
      skip_comment();
    } else if (kind == '{') {
      read_tag(TokenType::output_begin, TokenType::output_end, "}}");
    } else if (!read_raw()) {
      read_tag(TokenType::tag_begin, TokenType::tag_end, "%}");
    }
  }

  void skip_comment() {
    size_t end = rest_.find("#}");
    if (end == npos) fail("a comment lacks its '#}}'");
    if (end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+')) --end;
    rest_.remove_prefix(end);
    accept_end(rest_, "#}");
  }

  bool read_raw() {
    std::string_view after = text::strip_left(rest_);
    if (!accept(after, "raw")) return false;
    after = text::strip_left(after);
    if (!accept(after, "%}") && !(after.starts_with('-') && accept_end(after, "%}"))) return false;
    rest_ = after;
    for (size_t at = 0; (at = rest_.find("{%", at)) != npos; at += 2) {
      after = rest_.substr(at + 2);
      if (!accept(after, "-")) accept(after, "+");
      after = text::strip_left(after);
      if (!accept(after, "endraw")) continue;
      after = text::strip_left(after);
      if (!accept_end(after, "%}")) continue;
      read_data(at);
      rest_ = after;
      return true;
    }
    fail("'raw' lacks its 'endraw'");
  }

  void read_tag(TokenType begin, TokenType end, std::string_view closing) {
    add(begin, "");
    const int first_line = line_;
    for (open_brackets_ = 0; !(rest_ = text::strip_left(rest_)).empty(); read_token()) {
      count_lines();
      if (open_brackets_ == 0 && accept_end(rest_, closing)) {
        add(end, closing);
        return;
      }
    }
    line_ = first_line;
    fail("a tag lacks its '{}', or a bracket in it isn't closed", closing);
  }

  void read_token() {
    if (rest_.front() == '"' || rest_.front() == '\'') {
      read_string();
    } else if (is_digit(rest_.front(), 10)) {
      read_number();
    } else if (!read_name()) {
      read_symbol();
    }
  }

  bool read_name() {
    const std::string_view start = rest_;
    for (std::string_view after = rest_; !after.empty(); rest_ = after) {
      const char32_t code = text::take(after);
      if (code != '_' && !text::is_alphanumeric(code)) break;
    }
    if (start.size() == rest_.size()) return false;
    add(TokenType::name, start.substr(0, start.size() - rest_.size()));
    return true;
  }

  void read_symbol() {
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (!accept(rest_, pair)) continue;
      add(TokenType::symbol, pair);
      return;
    }
    const std::string_view symbol = text::first_character(rest_);
    if (symbol.find_first_of("([{") == 0) ++open_brackets_;
    if (symbol.find_first_of(")]}") == 0) --open_brackets_;
    if (symbol.find_first_of("+-*/%~()[]{}<>=.:|,") != 0 || open_brackets_ < 0) fail("unexpected '{}'", symbol);
    add(TokenType::symbol, symbol);
    rest_.remove_prefix(1);
  }

  void read_string() {
    const std::string_view quote = rest_.substr(0, 1);
    rest_.remove_prefix(1);
    std::string out;
    while (!accept(rest_, quote)) {
      if (rest_.empty()) fail("a string lacks its closing quote");
      if (accept(rest_, "\\")) {
        read_escape(rest_, out);
      } else {
        text::put(out, text::take(rest_));
      }
    }
    add(TokenType::string, out);
  }

  // Takes `prefix` and the digits after it, if there are any. An underscore may stand before a digit.
  bool read_digits(std::string_view prefix, int base, std::string& out) {
    std::string_view after = rest_;
    if (!accept(after, prefix) || after.empty() || !is_digit(after.front(), base)) return false;
    out += prefix;
    for (; !after.empty() && is_digit(after.front(), base); accept(after, "_")) {
      out += after.front();
      after.remove_prefix(1);
      rest_ = after;
    }
    return true;
  }

  template <typename Number, typename... Base>
  static Number parsed(std::string_view digits, Base... base) {
    Number number{};
    if (std::from_chars(digits.data(), digits.data() + digits.size(), number, base...).ec != std::errc()) {
      fail("numbers beyond 64 bits aren't supported");
    }
    return number;
  }

  void read_number() {
    std::string digits;
    for (const auto& [prefix, base] : {std::pair{"0x", 16}, {"0X", 16}, {"0o", 8}, {"0O", 8}, {"0b", 2}, {"0B", 2}}) {
      if (!read_digits(prefix, base, digits)) continue;
      add(TokenType::number, digits, Value::integer(parsed<int64_t>(digits.substr(2), base)));
      return;
    }
    const bool index = source_[offset() - 1] == '.';  // as in rows.0.1
    read_digits("", 10, digits);
    const bool fraction = !index && read_digits(".", 10, digits);
    const bool exponent =
        !index && std::ranges::any_of(std::array{"e", "E", "e+", "E+", "e-", "E-"},
                                      [&](const char* mark) { return read_digits(mark, 10, digits); });
    const Value number =
        fraction || exponent ? Value::real(parsed<double>(digits)) : Value::integer(parsed<int64_t>(digits));
    if (number.is_whole() && number.truthy() && digits.front() == '0')
      fail("the integer {} starts with a zero", digits);
    add(TokenType::number, digits, number);
  }

  std::string_view source_;
  std::string_view rest_;
  int& line_;
  size_t counted_ = 0;
  int open_brackets_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
  line = 1;
  return Lexer(normalised(source), line).run();
}

}  // namespace ballast::jinja
