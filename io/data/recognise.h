#pragma once

#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/json.h"

namespace ballast {

// A data set's first records, and what they appear to be.
struct Recognised {
  std::vector<Json> records;
  std::string settings;  // the YAML lines of its item in `datasets`, after `path`
  std::string description;
  bool holds_conversations = false;
};

// Reads at most `most` records. Refuses, with their keys, those of no known shape.
Recognised recognise(const fs::path& data, int64_t most);

}  // namespace ballast
