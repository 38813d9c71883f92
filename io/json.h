#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "io/files.h"

namespace ballast {

// Keeps keys in the order they were written, as Python's dictionaries do. Finding a key takes linear time.
using Json = nlohmann::ordered_json;

// Parses JSON as Python writes it: a bare NaN or Infinity reads as null. Throws an InputError that starts with
// `origin` and gives the line. Nesting deeper than 128 is refused.
Json parse_json(std::string_view text, std::string_view origin);

// Like parse_json, for records of data. An integer beyond 64 bits becomes a binary value that holds its digits.
Json parse_record_json(std::string_view text, std::string_view origin);

// Returns the value as JSON text. The binary value that parse_record_json makes of a long integer becomes its digits,
// but only if it is `value` itself, and not nested within it.
std::string written(const Json& value);

// A file that must hold one JSON object.
Json read_json_object(const fs::path& path);

void write_json(const fs::path& path, const Json& value);  // indented, and atomically

}  // namespace ballast
