#pragma once

#include "io/data/patterns.h"

// A run's folder or the cache may lie among the data, and what Ballast writes there must never be read as data. A
// user's own files in the same folders still are.
namespace ballast {

// Returns a filter that skips what any run wrote, any consolidated model, and any prepared data.
Skip own_files();

// Like own_files, but it skips only entries that lie directly in one of `folders`, or in its logs/.
Skip own_files_in(std::vector<fs::path> folders);

}  // namespace ballast
