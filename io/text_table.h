#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <vector>

#include "io/log.h"

namespace ballast {

using Table = std::vector<std::vector<std::string>>;  // rows of equal length, of which the first has the headings

// The table in aligned columns, for a terminal.
inline std::string aligned(const Table& table) {
  std::vector<size_t> widths(table.front().size());
  for (const auto& row : table)
    for (size_t at = 0; at < row.size(); ++at) widths[at] = std::max(widths[at], log::printable(row[at]).size());
  std::string text;
  for (const auto& row : table) {
    std::string line;
    for (size_t at = 0; at < row.size(); ++at) line += fmt::format("{:<{}}  ", log::printable(row[at]), widths[at]);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace ballast
