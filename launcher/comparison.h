#pragma once

#include "io/json.h"
#include "io/text_table.h"

// Several runs side by side, for `ballast status` and `ballast report`.
namespace ballast {

// What `ballast status --json` prints for several runs: `runs`, each with its status, its `folder`, and those of its
// `settings` that differ between the runs; and `best`, the folder of the run with the lowest evaluation loss.
Json compare_runs(const std::vector<fs::path>& folders);

// A row for each run of a comparison.
Table table_of(const Json& comparison);

}  // namespace ballast
