// Turns the rows of a batch into the arrays of ids, positions and labels that the layers read on the device.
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

// A prompt with as much of its answer as has been generated, and the sample's slot in the layers' caches.
struct Unfinished {
  std::span<const int32_t> ids;
  int64_t slot;
};

// Rows end to end with no padding, as the device sees them.
struct MicroBatch {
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

  // Cuts the rows into micro-batches of `rows_each`.
  std::vector<MicroBatch> send(std::span<const PlacedRow> rows, int64_t rows_each,
                               std::optional<uint64_t> dropout_seed);
  // Sends one micro-batch for generation, in which each sample's last token is labelled. With `only_last`, the samples'
  // other tokens are in the cache, and aren't sent.
  MicroBatch send(std::span<const Unfinished> samples, bool only_last);

 private:
  class Arrays;

  MicroBatch send_one(std::span<const PlacedRow> rows, int64_t index);

  const Job& job_;
  const RowGroup& group_;
  const ActivationBuffers& buffers_;
  Device& device_;
  const Memory& memory_;
  Event sent_;
  std::map<int32_t, int32_t> trained_rows_;  // by id
};

}  // namespace ballast
