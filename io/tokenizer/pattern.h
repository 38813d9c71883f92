#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace ballast::tokenizer {

struct Match {
  size_t begin;
  size_t end;
};

// Something to look for in valid UTF-8. A match is never empty. Thread-safe.
class Pattern {
 public:
  // Both throw std::invalid_argument with the reason. `source` is in the dialect of Oniguruma, which the `tokenizers`
  // library uses; what PCRE2 would read differently is translated or refused.
  static Pattern regex(std::string_view source);
  static Pattern literal(std::string_view text);

  std::optional<Match> find(std::string_view text, size_t from) const;

 private:
  Pattern() = default;

  std::string source_;
  std::shared_ptr<pcre2_real_code_8> code_;  // null for a literal
};

}  // namespace ballast::tokenizer
