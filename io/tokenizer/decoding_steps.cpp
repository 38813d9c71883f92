#include <charconv>

#include "io/tokenizer/steps.h"

namespace ballast::tokenizer {
namespace {

using Tokens = std::vector<std::string>;

// A token with a character outside the byte alphabet, as an added token may have, stands for itself.
std::string bytes_of(const std::string& token) { return bytes_spelled_by(token).value_or(token); }

std::string repaired(std::string_view bytes) {
  std::string text;
  for (size_t at = 0; at < bytes.size();) {
    const auto [code, size] = character_at(bytes, at);
    text += code < 0 ? replacement_character : bytes.substr(at, size);
    at += size;
  }
  return text;
}

// The byte that a token such as <0x0A> names.
std::optional<char> fallback_byte(const std::string& token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

std::string replaced(std::string_view text, const Pattern& pattern, std::string_view content) {
  std::string result;
  size_t done = 0;
  while (const auto match = pattern.find(text, done)) {
    result.append(text, done, match->begin - done).append(content);
    done = match->end;
  }
  return result.append(text, done);
}

}  // namespace

Decoder decoders::byte_level() {
  return [](Tokens& tokens) {
    std::string bytes;
    for (const std::string& token : tokens) bytes += bytes_of(token);
    tokens = {repaired(bytes)};
  };
}

Decoder decoders::byte_fallback() {
  return [](Tokens& tokens) {
    Tokens result;
    std::string run;
    const auto end_run = [&] {
      if (!is_utf8(run)) {
        result.insert(result.end(), run.size(), std::string(replacement_character));
      } else if (!run.empty()) {
        result.push_back(run);
      }
      run.clear();
    };
    for (std::string& token : tokens) {
      if (const auto byte = fallback_byte(token)) {
        run += *byte;
      } else {
        end_run();
        result.push_back(std::move(token));
      }
    }
    end_run();
    tokens = std::move(result);
  };
}

Decoder decoders::fuse(std::string separator) {
  return [separator = std::move(separator)](Tokens& tokens) {
    for (size_t at = 1; at < tokens.size(); ++at) tokens.front().append(separator).append(tokens[at]);
    tokens.resize(1);
  };
}

Decoder decoders::replace(Pattern pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](Tokens& tokens) {
    for (std::string& token : tokens) token = replaced(token, pattern, content);
  };
}

Decoder decoders::strip(std::string content, int64_t start, int64_t stop) {
  return [content = std::move(content), start, stop](Tokens& tokens) {
    for (std::string& token : tokens) {
      std::string_view rest = token;
      for (int64_t count = 0; count < start && rest.starts_with(content); ++count) rest.remove_prefix(content.size());
      for (int64_t count = 0; count < stop && rest.ends_with(content); ++count) rest.remove_suffix(content.size());
      token = std::string(rest);
    }
  };
}

Decoder decoders::metaspace(const std::string& replacement, PrependScheme scheme) {
  return [mark = Pattern::literal(replacement), scheme](Tokens& tokens) {
    for (size_t at = 0; at < tokens.size(); ++at) {
      tokens[at] = replaced(tokens[at], mark, at == 0 && scheme != PrependScheme::never ? "" : " ");
    }
  };
}

}  // namespace ballast::tokenizer
