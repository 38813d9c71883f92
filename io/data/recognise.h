#pragma once

#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/json.h"

// Guesses a data set's type from its first records, for `ballast init`.
namespace ballast {

struct FirstRecords {
  static constexpr int64_t most_kept = 1000;
  static constexpr int64_t most_counted = 20'000;

  explicit FirstRecords(const DatasetConfig& dataset);

  std::vector<Json> records;
  int64_t count = 0;
};

// What a data set's first records appear to be.
struct Recognised {
  std::string settings;  // the YAML lines of its item in `datasets` that give its type
  std::string description;
  bool holds_conversations = false;
};

// Disregards the data set's type. Refuses, with their keys, records of no known shape.
Recognised recognise(DatasetConfig dataset);

}  // namespace ballast
