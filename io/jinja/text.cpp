#include "io/jinja/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace ballast::jinja::text {
namespace {

bool continues(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80; }
int32_t point(char32_t code) { return static_cast<int32_t>(code); }

bool in_categories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const auto category = utf8proc_category(point(code));
  return category >= first && category <= last;
}

// Returns the size of the first character, or a negative number if it is broken.
ptrdiff_t decode(std::string_view text, int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
}

bool is_cased(char32_t code) {
  return is_lower(code) || is_upper(code) || utf8proc_category(point(code)) == UTF8PROC_CATEGORY_LT;
}

void put_lower(std::string& out, char32_t code, bool after_cased, std::string_view rest) {
  if (code == U'İ') {
    out += "i\u0307";
  } else if (code == U'Σ' && after_cased && (rest.empty() || !is_cased(take(rest)))) {
    out += "ς";
  } else {
    put(out, utf8proc_tolower(point(code)));
  }
}

void put_upper(std::string& out, char32_t code, bool title) {
  // A letter whose capital is several letters, such as ß, also folds to several.
  std::array<int32_t, 4> parts{};
  int unused = 0;
  auto count =
      is_lower(code) ? utf8proc_decompose_char(point(code), parts.data(), parts.size(), UTF8PROC_CASEFOLD, &unused) : 1;
  if (count <= 1) {
    parts[0] = point(code);
    count = 1;
  }
  put(out, title ? utf8proc_totitle(parts[0]) : utf8proc_toupper(parts[0]));
  for (int at = 1; at < count; ++at) put(out, title ? parts[at] : utf8proc_toupper(parts[at]));
}

}  // namespace

std::string_view first_character(std::string_view text) {
  size_t size = 1;
  while (size < text.size() && continues(text[size])) ++size;
  return text.substr(0, size);
}

std::string_view last_character(std::string_view text) {
  size_t start = text.empty() ? 0 : text.size() - 1;
  while (start > 0 && continues(text[start])) --start;
  return text.substr(start);
}

char32_t take(std::string_view& text) {
  const std::string_view character = first_character(text);
  text.remove_prefix(character.size());
  int32_t code = static_cast<unsigned char>(character.front());
  return code < 0x80 || decode(character, code) > 0 ? static_cast<char32_t>(code) : U'\uFFFD';
}

void put(std::string& out, char32_t code) {
  std::array<uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(point(code), bytes.data());
  out.append(reinterpret_cast<const char*>(bytes.data()), size);
}

void put_escape(std::string& out, char32_t code) {
  int digits = 2;
  if (code > 0xFF) digits = code > 0xFFFF ? 8 : 4;
  out += '\\';
  out += "xuU"[digits / 4];
  while (digits-- > 0) out += "0123456789abcdef"[(code >> (4 * digits)) & 15U];
}

size_t length(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return !continues(byte); });
}

size_t offset_of(std::string_view text, size_t index) {
  for (size_t at = 0; at < text.size(); ++at) {
    if (!continues(text[at]) && index-- == 0) return at;
  }
  return text.size();
}

size_t valid_bytes(std::string_view text) {
  size_t at = 0;
  for (int32_t code = 0; at < text.size();) {
    const auto size = decode(text.substr(at), code);
    if (size <= 0) break;
    at += size;
  }
  return at;
}

size_t find(std::string_view text, std::string_view wanted, size_t from) {
  if (from + wanted.size() > text.size()) return std::string_view::npos;
  if (wanted.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

bool is_space(char32_t code) {
  if (code < 0x80) return (code >= 9 && code <= 13) || (code >= 28 && code <= 32);
  return code == 0x85 || in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_line_break(char32_t code) {
  return (code >= 10 && code <= 13) || (code >= 28 && code <= 30) || code == 0x85 || code == 0x2028 || code == 0x2029;
}

bool is_letter(char32_t code) { return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }
bool is_decimal(char32_t code) { return utf8proc_category(point(code)) == UTF8PROC_CATEGORY_ND; }
bool is_lower(char32_t code) {
  return utf8proc_category(point(code)) == UTF8PROC_CATEGORY_LL || utf8proc_islower(point(code)) != 0;
}
bool is_upper(char32_t code) {
  return utf8proc_category(point(code)) == UTF8PROC_CATEGORY_LU || utf8proc_isupper(point(code)) != 0;
}

bool is_alphanumeric(char32_t code) {
  return is_letter(code) || in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool is_printable(char32_t code) {
  return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

std::string_view strip_left(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_space(take(rest));) text = rest;
  return text;
}

std::string_view strip_right(std::string_view text) {
  while (!text.empty()) {
    std::string_view last = last_character(text);
    const size_t size = last.size();
    if (!is_space(take(last))) break;
    text.remove_suffix(size);
  }
  return text;
}

std::string in_case(std::string_view text, Case wanted) {
  std::string out;
  for (bool after_cased = false; !text.empty();) {
    const char32_t code = take(text);
    if (wanted == Case::upper) {
      put_upper(out, code, false);
    } else if ((wanted == Case::title && !after_cased) || (wanted == Case::capitalized && out.empty())) {
      put_upper(out, code, true);
    } else {
      put_lower(out, code, after_cased, text);
    }
    after_cased = is_cased(code);
  }
  return out;
}

std::string html_escaped(std::string_view text) {
  static constexpr std::string_view special = "&<>'\"";
  static constexpr std::array entities{"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string out;
  for (const char byte : text) {
    if (const size_t which = special.find(byte); which != std::string_view::npos) {
      out += entities[which];
    } else {
      out += byte;
    }
  }
  return out;
}

}  // namespace ballast::jinja::text
