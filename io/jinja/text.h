#pragma once

#include <cstddef>
#include <string>
#include <string_view>

// UTF-8 text, counted and classified by code point as Python does it. Broken UTF-8 is never read past its end.
namespace ballast::jinja::text {

std::string_view first_character(std::string_view text);  // empty if the text is
std::string_view last_character(std::string_view text);
char32_t take(std::string_view& text);  // removes the first character of a text that isn't empty
void put(std::string& out, char32_t code);
void put_escape(std::string& out, char32_t code);  // as \xe9, \u20ac or \U0001f600

size_t length(std::string_view text);
size_t offset_of(std::string_view text, size_t index);  // the size, if there is no such character
size_t valid_bytes(std::string_view text);              // how much of its start is UTF-8
size_t find(std::string_view text, std::string_view wanted, size_t from = 0);  // in linear time

bool is_space(char32_t code);
bool is_line_break(char32_t code);
bool is_letter(char32_t code);
bool is_decimal(char32_t code);
bool is_alphanumeric(char32_t code);
bool is_printable(char32_t code);
bool is_lower(char32_t code);
bool is_upper(char32_t code);

std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);

enum class Case { lower, upper, capitalized, title };
std::string in_case(std::string_view text, Case wanted);

std::string html_escaped(std::string_view text);

}  // namespace ballast::jinja::text
