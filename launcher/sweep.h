#pragma once

#include <map>

#include "io/process.h"
#include "io/run/sweep_list.h"

// A sweep is a folder with one ordinary run for each combination of some settings' values. A hidden file lists them.
namespace ballast {

struct Variant {
  std::string name;  // of the run's folder. It depends only on the values, so a sweep can be given more of them later.
  Words overrides;   // each like the value of --set
};

// Every combination of `axes`, each of which is like "KEY=[A, B]". `fixed` are the values of --set. Throws InputError.
std::vector<Variant> variants_of(const Words& axes, const Words& fixed);

bool holds_run(const fs::path& folder);

// Adds a run to the sweep's list, unless it is there.
void add_to_sweep(const fs::path& folder, const std::string& name);

// The runs' folders, with each sweep replaced by those of its runs that are still there. Throws InputError for a path
// that holds neither.
std::vector<fs::path> runs_at(const Words& paths);

// The settings in the text of a config, by dotted key, each as YAML on one line.
std::map<std::string, std::string> settings_in(std::string_view yaml, const fs::path& origin);

// Those that a run last started with. None if it hasn't started.
std::map<std::string, std::string> settings_of_run(const fs::path& folder);

}  // namespace ballast
