// Decides which of the encoded samples are kept, and counts the others for the report.
#pragma once

#include <unordered_set>

#include "io/data/encoder.h"

namespace ballast {

// What became of the samples of one data set, or of several. A pair counts as one.
struct Tally {
  void add(const Tally& other);
  int64_t kept() const { return records - too_long - too_short - unlabelled - repeated; }

  std::string describe(const DataConfig& data) const;
  std::string describe_losses(const DataConfig& data) const;  // each line after a line break

  int64_t records = 0;
  int64_t too_long = 0;
  int64_t too_short = 0;
  int64_t unlabelled = 0;
  int64_t repeated = 0;
  int64_t truncated = 0;  // which are kept
  int64_t rejected = 0;   // of the kept, KTO's bad answers
  int64_t longest = 0;
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  int64_t with_unknown_role = 0;
  std::string unknown_role;  // the first
  std::string remarks;       // on what was left out of the records
};

class Selection {
 public:
  using Sink = std::function<void(std::span<const int32_t> ids, std::span<const int32_t> labels)>;

  Selection(const DataConfig& data, Sink keep) : data_(data), keep_(std::move(keep)) {}

  // Passes on what is kept of one record. Throws InputError for a long sample, if the config says so.
  void offer(const EncodedSample& record, Tally& tally);

 private:
  void offer_together(std::span<const EncodedSample> halves, Tally& tally);

  const DataConfig& data_;
  Sink keep_;
  std::unordered_set<uint64_t> seen_;  // checksums, for dataset_exact_deduplication
};

}  // namespace ballast
