#include "trainer/model/micro_batch.h"

#include <algorithm>

namespace ballast {

int64_t count_labels(const Row& row) {
  int64_t count = 0;
  for (const Sample& sample : row)
    count += std::ranges::count_if(sample.labels.subspan(1), [](int32_t label) { return label != untrained_label; });
  return count;
}

MicroBatch MicroBatch::part(int64_t first, int64_t end) const {
  MicroBatch it = *this;
  for (Indices* array : {&it.ids, &it.positions, &it.dropout_keys}) *array = slice(*array, first, end - first);
  it.hidden = hidden.row_range(first, end - first);
  it.attention.sample_edges = {0, static_cast<int32_t>(end)};
  it.earlier_tokens = it.attention.first_wanted = first;
  return it;
}

std::vector<MicroBatch> TokenFeed::send(std::span<const PlacedRow> rows, int64_t rows_each,
                                        std::optional<uint64_t> dropout_seed) {
  rank_.device.synchronize(sent_);  // the last wave's copies read the same staging memory
  std::vector<MicroBatch> wave;
  for (int64_t first = 0; first < std::ssize(rows); first += rows_each) {
    wave.push_back(send_one(slice(rows, first, std::min(rows_each, std::ssize(rows) - first)), std::ssize(wave)));
    wave.back().dropout_seed = dropout_seed;
  }
  sent_ = rank_.device.record(Stream::compute);
  return wave;
}

MicroBatch TokenFeed::send_one(std::span<const PlacedRow> rows, int64_t index) {
  const ActivationBuffers& buffers = rank_.buffers.activations;
  int64_t tokens = 0;
  for (const PlacedRow& row : rows)
    for (const Sample& sample : row.samples) tokens += std::ssize(sample.ids);
  const auto staging = slice(as_span<int32_t>(rank_.memory.at(buffers.token_staging, index)), 0, token_arrays * tokens);
  rank_.device.note_direct_access({std::as_bytes(staging), true});

  enum Array { ids, positions, dropout_keys, labelled, targets };
  std::array<int64_t, token_arrays> sizes{};
  const auto append = [&](Array array, int64_t value) {
    staging[array * tokens + sizes[array]++] = static_cast<int32_t>(value);
  };
  AttentionSpec attention{rank_.job.model.head_size, {0}, rank_.job.model.window};
  for (const PlacedRow& row : rows) {
    int64_t key = row.place * rank_.job.config.data.sequence_len;
    for (const Sample& sample : row.samples) {
      for (int64_t position = 0; position < std::ssize(sample.ids); ++position) {
        if (position + 1 < std::ssize(sample.ids) && sample.labels[position + 1] != untrained_label) {
          append(labelled, sizes[ids]);
          append(targets, sample.labels[position + 1]);
        }
        append(ids, sample.ids[position]);
        append(positions, position);
        append(dropout_keys, key++);
      }
      attention.sample_edges.push_back(static_cast<int32_t>(sizes[ids]));
    }
  }

  const Bytes on_device = rank_.memory.at(buffers.token_data, index);
  rank_.device.copy(Stream::compute, std::as_bytes(staging), on_device);
  const auto view = [&](Array array) { return slice(as_span<const int32_t>(on_device), array * tokens, sizes[array]); };
  return {index,
          view(ids),
          view(positions),
          view(dropout_keys),
          view(labelled),
          view(targets),
          std::move(attention),
          rank_.matrix(buffers.hidden, tokens, rank_.job.model.hidden_size, index)};
}

}  // namespace ballast
