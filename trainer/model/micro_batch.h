#pragma once

#include <optional>

#include "io/data/prepared.h"
#include "trainer/shard/rank_state.h"

namespace ballast {

// A row, and its place in the global batch, which decides its random draws.
struct PlacedRow {
  Row samples;
  int64_t place;
};

// Rows end to end with no padding, as the device sees them.
struct MicroBatch {
  int64_t tokens() const { return std::ssize(ids); }
  // The tokens from `first` to `end` of its only sample, for a forward pass that follows one over those before.
  MicroBatch part(int64_t first, int64_t end) const;

  int64_t index = 0;  // in its wave
  Indices ids;
  Indices positions;     // within each sample
  Indices dropout_keys;  // one for each token of the global batch
  Indices labelled;      // the tokens whose next one is trained
  Indices targets;       // and those next ones
  AttentionSpec attention;
  Matrix hidden;                         // on the way back, its gradient
  std::optional<uint64_t> dropout_seed;  // none in evaluation
  int64_t earlier_tokens = 0;            // of a part
};

// The tokens that the loss counts. A sample's first is never predicted.
int64_t count_labels(const Row& row);

// Sends the micro-batches of one wave after another to the device.
class TokenFeed {
 public:
  explicit TokenFeed(RankState& rank) : rank_(rank) {}

  std::vector<MicroBatch> send(std::span<const PlacedRow> rows, int64_t rows_each,
                               std::optional<uint64_t> dropout_seed);

 private:
  MicroBatch send_one(std::span<const PlacedRow> rows, int64_t index);

  RankState& rank_;
  Event sent_;
};

}  // namespace ballast
