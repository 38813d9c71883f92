#include "io/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cctype>
#include <stdexcept>

#include "io/error.h"

namespace ballast::tokenizer {
namespace {

[[noreturn]] void refuse(std::string_view construct) {
  throw std::invalid_argument(fmt::format("'{}' in a regular expression isn't supported", construct));
}

// Translates the escape that `rest` starts with, and consumes it.
std::string_view take_escape(std::string_view& rest) {
  const bool braced = rest.starts_with("\\p{") || rest.starts_with("\\P{") || rest.starts_with("\\x{");
  const size_t close = braced ? rest.find('}') : std::string_view::npos;
  const std::string_view escape = rest.substr(0, close == std::string_view::npos ? 2 : close + 1);
  rest.remove_prefix(escape.size());
  // PCRE2's own \s takes U+180E too.
  if (escape == "\\s") return "\\p{White_Space}";
  if (escape == "\\S") return "\\P{White_Space}";
  const bool same_meaning = std::string_view("dDfnrtAz").find(escape.back()) != std::string_view::npos;
  if (std::isalnum(static_cast<unsigned char>(escape.back())) != 0 && !same_meaning) refuse(escape);
  return escape;
}

void check_construct(std::string_view rest, bool in_class) {
  if (in_class) {
    if (rest.starts_with('[') || rest.starts_with("&&")) refuse(rest.substr(0, 2));
    return;
  }
  for (const std::string_view differing : {"}+", "(?m", "(?s", "(?i)", "(*", "[]", "[^]"}) {
    if (rest.starts_with(differing)) refuse(differing);
  }
}

std::string in_pcre2_dialect(std::string_view rest) {
  std::string result;
  bool in_class = false;
  while (!rest.empty()) {
    if (rest.front() == '\\') {
      result += take_escape(rest);
      continue;
    }
    check_construct(rest, in_class);
    in_class = rest.front() == '[' || (in_class && rest.front() != ']');
    result += rest.front();
    rest.remove_prefix(1);
  }
  return result;
}

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> buffer{};
  const int size = pcre2_get_error_message(error, buffer.data(), buffer.size());
  return {buffer.begin(), buffer.begin() + std::max(size, 0)};
}

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// What one thread needs to run any pattern.
struct Matcher {
  Owned<pcre2_match_data> data{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> context{pcre2_match_context_create(nullptr), pcre2_match_context_free};

  Matcher() {
    if (!data || !context) throw std::bad_alloc();
    // Backing out of a run of spaces takes a step for each, and the default allows only ten million.
    pcre2_set_match_limit(context.get(), 1U << 30);
  }
};

}  // namespace

Pattern Pattern::regex(std::string_view source) {
  const std::string translated = in_pcre2_dialect(source);
  int error = 0;
  PCRE2_SIZE offset = 0;
  Pattern pattern;
  pattern.source_ = source;
  pattern.code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr),
                      pcre2_code_free);
  if (!pattern.code_) throw std::invalid_argument("the regular expression isn't valid: " + message_of(error));
  uint32_t matches_nothing = 0;
  pcre2_pattern_info(pattern.code_.get(), PCRE2_INFO_MATCHEMPTY, &matches_nothing);
  if (matches_nothing != 0) throw std::invalid_argument("a pattern that matches an empty text isn't supported");
  pcre2_jit_compile(pattern.code_.get(), PCRE2_JIT_COMPLETE);  // where that is forbidden, PCRE2 interprets
  return pattern;
}

Pattern Pattern::literal(std::string_view text) {
  if (text.empty()) throw std::invalid_argument("an empty pattern isn't supported");
  Pattern pattern;
  pattern.source_ = text;
  return pattern;
}

std::optional<Match> Pattern::find(std::string_view text, size_t from) const {
  if (from >= text.size()) return std::nullopt;
  if (!code_) {
    const size_t at = text.find(source_, from);
    if (at == std::string_view::npos) return std::nullopt;
    return Match{at, at + source_.size()};
  }
  thread_local const Matcher matcher;
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                 PCRE2_NO_UTF_CHECK, matcher.data.get(), matcher.context.get());
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) {
    throw InputError("the tokenizer's pattern '{}' fails on this text: {}. Split the text, or simplify the pattern.",
                     source_, message_of(result));
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(matcher.data.get());
  return Match{bounds[0], bounds[1]};
}

}  // namespace ballast::tokenizer
