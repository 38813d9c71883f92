#pragma once

#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/data/records.h"
#include "io/data/slice.h"
#include "io/hash.h"
#include "io/hub/dataset.h"

namespace ballast {

// The records that one item of `datasets` stands for.
struct Source {
  struct Part {
    std::vector<DataFile> files;
    Slice slice;  // of their records together
  };

  // A seeded choice among all the parts' records: one of several equal shards, and then a share of that.
  struct Sampling {
    int64_t shards, index;
    double weight;
  };

  std::string name;  // for messages
  std::vector<Part> parts;
  std::string remarks;  // lines for the report, on files that were left out or mixed
  std::optional<Sampling> sampling;

  // Adds to `key` everything that decides the records, except where the files are. Returns the files' hashes, by path.
  std::map<std::string, std::string> add_to(Fingerprint& key) const;
};

// Finds the files, on disk or on the hub. `usual_split` is for a data set that names none.
Source find_source(const DatasetConfig& dataset, const std::string& usual_split, hub::Lookup lookup);

// Returns the sources of `datasets`, and then those of `test_datasets`. `output_dir` matters only under the first
// release's rules.
std::vector<Source> find_sources(const DataConfig& data, hub::Lookup lookup, const fs::path& output_dir = {});

}  // namespace ballast
