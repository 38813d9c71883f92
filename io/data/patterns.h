#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"

// File names with wildcards, as the `datasets` library reads them.
namespace ballast {

using Names = std::vector<std::string>;

// The names that match each pattern in turn, each once. `**` stands for any depth of folders. Wildcards pass over
// hidden files, folders such as __MACOSX, and the files that describe a data set, such as README.md.
Names matching(const Names& names, const Names& patterns);

// The files below a folder, sorted, by their paths within it.
Names files_below(const fs::path& folder, size_t max_depth = 32);

// The files on disk that a pattern matches, sorted; or the file of that very name.
Names expand(const fs::path& pattern);

// For messages: "a, b, c and 7 more".
std::string some_of(const Names& names);

}  // namespace ballast
