#pragma once

#include <functional>
#include <string>
#include <vector>

#include "io/files.h"

namespace ballast::hub {

enum class Lookup {
  latest,  // asks the hub what the revision is now
  cached,  // asks only if the cache lacks something
};

// A data set's files, by their paths within `folder`. On the hub, only README.md and those chosen need be there.
struct DatasetFiles {
  fs::path folder;
  std::vector<std::string> names;
};

using ChooseFiles = std::function<std::vector<std::string>(const DatasetFiles&)>;

// Downloads the chosen files of a data set into the standard cache, unless they are there. An empty `revision` is main.
DatasetFiles fetch_dataset(const std::string& name, const std::string& revision, Lookup lookup,
                           const ChooseFiles& choose);

}  // namespace ballast::hub
