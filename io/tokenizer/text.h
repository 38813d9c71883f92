#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Text on its way through the tokenizer. Each byte remembers where in the original text it came from, so that tokens
// get their offsets even after normalisation.
namespace ballast::tokenizer {

// The bytes of the original text that something stands for.
struct Origin {
  uint32_t begin;
  uint32_t end;
};

inline constexpr Origin untraced{std::numeric_limits<uint32_t>::max(), std::numeric_limits<uint32_t>::max()};

// A stretch of UTF-8 on its way to becoming tokens, with the origins of its bytes, which never decrease. They take
// eight times the text's memory, so they may stop early: the rest is then untraced.
struct Piece {
  std::string_view text;
  std::span<const Origin> origins;

  Piece slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin),
            origins.first(std::min(end, origins.size())).subspan(std::min(begin, origins.size()))};
  }
  Origin origin_at(size_t at) const { return at < origins.size() ? origins[at] : untraced; }
  Origin origin(size_t begin, size_t end) const { return {origin_at(begin).begin, origin_at(end - 1).end}; }
  Origin origin() const { return origin(0, text.size()); }
};

// Which bytes get an origin. Offsets need `all`. The ids alone depend only on which bytes stand for the text's first
// character.
enum class Tracing { all, first_character };

// Throws InputError unless the text is UTF-8 of a size that fits.
std::vector<Origin> origins_of(std::string_view text, Tracing tracing);

// Owns what a Piece views.
class TracedText {
 public:
  // Spares a long text the copy that growing makes.
  void reserve(size_t bytes) { text_.reserve(bytes); }

  void append(std::string_view text, Origin origin) {
    text_ += text;
    if (origin.begin != untraced.begin) origins_.insert(origins_.end(), text.size(), origin);
  }
  void append(Piece piece) {
    text_ += piece.text;
    origins_.insert(origins_.end(), piece.origins.begin(), piece.origins.end());
  }
  Piece piece() const { return {text_, origins_}; }

 private:
  std::string text_;
  std::vector<Origin> origins_;
};

// Where the text breaks UTF-8's rules, `code` is -1 and `size` counts the bytes that one U+FFFD replaces.
struct Character {
  int32_t code;
  size_t size;
};

inline constexpr std::string_view replacement_character = "\uFFFD";

Character character_at(std::string_view text, size_t at);
Character character_before(std::string_view text, size_t at);  // in valid text
std::string utf8_of(int32_t code);
bool is_utf8(std::string_view text);

// A byte-level vocabulary spells each byte as one printable character.
std::string_view spelling_of_byte(uint8_t byte);
std::optional<std::string> bytes_spelled_by(std::string_view token);

}  // namespace ballast::tokenizer
