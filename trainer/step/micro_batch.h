#pragma once

#include <map>
#include <optional>

#include "io/data/prepared.h"
#include "trainer/device/memory.h"
#include "trainer/layers/pass.h"
#include "trainer/plan/buffers.h"

namespace ballast {

// A row, and its place in the global batch, which decides its random draws.
struct PlacedRow {
  Row samples;
  int64_t place;
  int64_t first_sample = 0;  // among all the batch's
};

// Rows end to end with no padding, as the device sees them.
struct MicroBatch {
  // The tokens from `first` to `end` of its only sample, for a forward pass that follows one over those before.
  MicroBatch part(int64_t first, int64_t end) const;

  // Labelled tokens in a row that count towards one part of one sample's Score.
  struct LabelRun {
    int64_t sample;
    bool is_answer;
    int64_t count;
  };

  int64_t index = 0;  // in its wave
  Tokens tokens;
  Matrix hidden;  // on the way back, its gradient
  std::vector<LabelRun> label_runs;
};

// The row of the rotary tables that a sample of this length starts at.
int64_t first_position(const Architecture& model, int64_t sample_tokens);

int64_t count_tokens(const Row& row);

// The tokens that the loss counts. A sample's first is never predicted.
int64_t count_labels(const Row& row);

// Sends the micro-batches of one wave after another to the device. Of shared rows it sends the rank's own slice.
class TokenFeed {
 public:
  TokenFeed(const Job& job, const RowGroup& group, const ActivationBuffers& buffers, Device& device,
            const Memory& memory);

  // In generation, each sample ends in an unseen token, which only stands for the one that is to be predicted.
  std::vector<MicroBatch> send(std::span<const PlacedRow> rows, int64_t rows_each, std::optional<uint64_t> dropout_seed,
                               int64_t unseen_tokens = 0);

 private:
  MicroBatch send_one(std::span<const PlacedRow> rows, int64_t index, int64_t unseen_tokens);

  const Job& job_;
  const RowGroup& group_;
  const ActivationBuffers& buffers_;
  Device& device_;
  const Memory& memory_;
  Event sent_;
  std::map<int32_t, int32_t> trained_rows_;  // by id
};

}  // namespace ballast
