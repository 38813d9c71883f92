#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "io/config/document.h"

// Reads typed values as people write them for PyYAML, and writes them so that both PyYAML and Ballast read them back.
namespace ballast::config {

// Thrown when a value doesn't suit its key. The message gives the remedy, and whoever catches it adds the place and the
// key.
class BadValue : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws a BadValue that says what the value is, and to use `expected` instead.
[[noreturn]] void reject(const Value& value, std::string_view expected);

std::string lower_case(std::string_view text);
std::vector<std::string_view> words_of(std::string_view text);  // split at spaces

// Whether the value is one of the space-separated `words`, in any letter case. Truth values and numbers are compared by
// meaning, so `yes` matches `true`.
bool is_one_of(const Value& value, std::string_view words);

std::optional<bool> truth_of(std::string_view text);
std::optional<double> number_of(std::string_view text);  // empty unless the text is a finite number

bool read_flag(const Value& value);
int64_t read_integer(const Value& value, int64_t lowest, int64_t highest);
int64_t read_size(const Value& value);  // bytes
std::string read_string(const Value& value);
std::string read_path(const Value& value);  // with a leading ~ expanded

// Looks for the path from the working folder, and then from the folder of the file that gave the value. Returns an
// absolute path if it is found, and otherwise what read_path gives. With `folder_only`, only a folder counts as found.
std::string read_input_path(const Value& value, bool folder_only);

std::string write_number(double number);
std::string write_size(int64_t bytes);
std::string write_string(std::string_view text);

}  // namespace ballast::config
