#pragma once

#include <map>
#include <optional>
#include <string>

#include "io/data/patterns.h"
#include "io/data/records.h"

// Which of a folder's or a repository's files belong to which split, by the rules of the `datasets` library.
namespace ballast {

using Splits = std::map<std::string, Names>;

// What a file's name says of its format, under any compression.
std::optional<FileType> type_by_name(const fs::path& name);

// By the names of the files and their folders. Empty if they name no split.
Splits splits_by_name(const Names& names);

// Finds the splits from `configs` in the front matter of `folder`'s README.md. Returns nothing if it has none. An empty
// `subset` is the default one. `names` must be sorted.
std::optional<Splits> splits_by_card(const fs::path& folder, const Names& names, const std::string& subset);

// Returns the files of the `wanted` format, or all if none has it. With no `wanted`, it takes the commonest format.
Names of_one_format(const Names& names, std::optional<FileType> wanted);

}  // namespace ballast
