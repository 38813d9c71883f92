#include "trainer/step/micro_batch.h"

#include <algorithm>

namespace ballast {
namespace {

void extend_runs(std::vector<MicroBatch::LabelRun>& runs, int64_t sample, bool is_answer) {
  if (runs.empty() || runs.back().sample != sample || runs.back().is_answer != is_answer)
    runs.push_back({sample, is_answer, 0});
  ++runs.back().count;
}

}  // namespace

int64_t first_position(const Architecture& model, int64_t sample_tokens) {
  return model.rotaries().empty() ? 0 : model.rotaries().front().first_row(sample_tokens);
}

int64_t count_tokens(const Row& row) {
  int64_t count = 0;
  for (const Sample& sample : row) count += std::ssize(sample.ids);
  return count;
}

int64_t count_labels(const Row& row) {
  int64_t count = 0;
  for (const Sample& sample : row)
    count += std::ranges::count_if(sample.labels.subspan(1), [](int32_t label) { return label != untrained_label; });
  return count;
}

// A micro-batch's arrays of integers, which are filled on the host and then copied to the device together.
class TokenFeed::Arrays {
 public:
  enum Name { ids, positions, dropout_keys, labelled, targets, trained_rows };

  Arrays(const TokenFeed& feed, int64_t index, int64_t tokens)
      : feed_(feed),
        index_(index),
        tokens_(tokens),
        staging_(slice(as_span<int32_t>(feed.memory_.at(feed.buffers_.token_staging, index)), 0,
                       token_arrays(feed.job_) * tokens)) {
    feed.device_.note_direct_access({std::as_bytes(staging_), true});
  }

  bool has_trained_rows() const { return token_arrays(feed_.job_) > trained_rows; }
  int64_t size(Name array) const { return sizes_[array]; }
  void append(Name array, int64_t value) { staging_[array * tokens_ + sizes_[array]++] = static_cast<int32_t>(value); }

  MicroBatch send(std::vector<int32_t> sample_edges) const {
    const ActivationBuffers& buffers = feed_.buffers_;
    const Architecture& model = feed_.job_.model;
    const Bytes on_device = feed_.memory_.at(buffers.token_data, index_);
    feed_.device_.copy(Stream::compute, std::as_bytes(staging_), on_device);
    const auto view = [&](Name array) {
      return slice(as_span<const int32_t>(on_device), array * tokens_, sizes_[array]);
    };
    MicroBatch batch{
        index_,
        {view(ids), view(positions), view(dropout_keys), view(labelled), view(targets),
         has_trained_rows() ? view(trained_rows) : Indices(), std::move(sample_edges)},
        {feed_.memory_.at(buffers.hidden, index_), buffers.sizes.compute_type, tokens_, model.hidden_size()}};
    for (size_t at = 0; at < buffers.carried.size(); ++at)
      batch.tokens.carried.emplace_back(feed_.memory_.at(buffers.carried[at], index_), batch.hidden.type, tokens_,
                                        model.carried()[at].columns);
    return batch;
  }

 private:
  const TokenFeed& feed_;
  int64_t index_, tokens_;
  std::span<int32_t> staging_;
  std::array<int64_t, trained_rows + 1> sizes_{};
};

TokenFeed::TokenFeed(const Job& job, const RowGroup& group, const ActivationBuffers& buffers, Device& device,
                     const Memory& memory)
    : job_(job), group_(group), buffers_(buffers), device_(device), memory_(memory) {
  if (const TensorId rows = job.parameters.parts.front().tensors.front().token_rows)
    for (int32_t row = 0; const int64_t id : job.parameters[rows].ids) trained_rows_[static_cast<int32_t>(id)] = row++;
  trained_rows_.erase(job.model.design().embedding.padding_id.value_or(-1));  // whose lookup has no gradient
}

std::vector<MicroBatch> TokenFeed::send(std::span<const PlacedRow> rows, int64_t rows_each,
                                        std::optional<uint64_t> dropout_seed) {
  device_.synchronize(sent_);  // the last wave's copies read the same staging memory
  std::vector<MicroBatch> wave;
  for (int64_t first = 0; first < std::ssize(rows); first += rows_each) {
    wave.push_back(send_one(slice(rows, first, std::min(rows_each, std::ssize(rows) - first)), std::ssize(wave)));
    wave.back().tokens.dropout_seed = dropout_seed;
  }
  sent_ = device_.record(Stream::compute);
  return wave;
}

// The staging memory is free, because the last pass's logits have been read.
MicroBatch TokenFeed::send(std::span<const Unfinished> samples, bool only_last) {
  using enum Arrays::Name;
  std::vector<int32_t> edges{0};
  CacheUse cache{.continues = only_last};
  for (const Unfinished& sample : samples) {
    edges.push_back(edges.back() + static_cast<int32_t>(only_last ? 1 : sample.ids.size()));
    cache.slots.push_back(sample.slot);
  }
  Arrays arrays(*this, 0, edges.back());
  for (const Unfinished& sample : samples) {
    const int64_t length = std::ssize(sample.ids);
    for (int64_t at = only_last ? length - 1 : 0; at < length; ++at) {
      arrays.append(ids, sample.ids[at]);
      arrays.append(positions, first_position(job_.model, length) + at);
      arrays.append(dropout_keys, sample.slot * job_.config.data.sequence_len + at);
    }
    arrays.append(labelled, arrays.size(ids) - 1);
  }
  MicroBatch batch = arrays.send(edges);
  cache.places = batch.tokens.dropout_keys;  // generation has no dropout, so that array was free for them
  batch.tokens.cache = std::move(cache);
  batch.tokens.row_edges = std::move(edges);
  return batch;
}

MicroBatch TokenFeed::send_one(std::span<const PlacedRow> rows, int64_t index) {
  using enum Arrays::Name;
  int64_t in_rows = 0;
  for (const PlacedRow& row : rows) in_rows += count_tokens(row.samples);
  const std::vector<int64_t> slices = group_.token_edges(std::max<int64_t>(in_rows, group_.size()));
  const int64_t first_own = slices[group_.index()];
  const int64_t tokens = slices[group_.index() + 1] - first_own;
  Arrays arrays(*this, index, tokens);
  std::vector<int32_t> sample_edges{0};
  std::vector<MicroBatch::LabelRun> runs;
  const auto add_sample = [&](const Sample& sample, int64_t first_key, int64_t number) {
    const int64_t start = sample_edges.back();
    const int64_t length = std::ssize(sample.ids);
    const int64_t first = first_position(job_.model, length);
    for (int64_t at = std::max<int64_t>(0, first_own - start); at < std::min(length, first_own + tokens - start);
         ++at) {
      if (at + 1 < length && sample.labels[at + 1] != untrained_label) {
        arrays.append(labelled, arrays.size(ids));
        arrays.append(targets, sample.labels[at + 1]);
        extend_runs(runs, number, at + 1 >= sample.answer_start);
      }
      if (arrays.has_trained_rows())
        arrays.append(trained_rows, trained_rows_.contains(sample.ids[at]) ? trained_rows_.at(sample.ids[at]) : -1);
      arrays.append(ids, sample.ids[at]);
      arrays.append(positions, first + at);
      arrays.append(dropout_keys, first_key + at);
    }
    sample_edges.push_back(static_cast<int32_t>(start + length));
  };
  std::vector<int32_t> row_edges{static_cast<int32_t>(-first_own)};
  for (const PlacedRow& row : rows) {
    const int64_t row_start = sample_edges.back();
    for (int64_t number = row.first_sample; const Sample& sample : row.samples)
      add_sample(sample, row.place * job_.config.data.row_tokens() + sample_edges.back() - row_start, number++);
    row_edges.push_back(static_cast<int32_t>(sample_edges.back() - first_own));
  }
  // No rank's slice may be empty. A filler is a sample of one token, so it has no label and no other token sees it.
  const Sample& any = rows.front().samples.front();
  while (sample_edges.back() < slices.back()) add_sample({any.ids.first(1), any.labels.first(1)}, 0, 0);

  MicroBatch batch = arrays.send(std::move(sample_edges));
  batch.label_runs = std::move(runs);
  if (buffers_.label_losses.bytes > 0) {
    batch.tokens.label_losses =
        slice(as_span<float>(memory_.at(buffers_.label_losses, index)), 0, arrays.size(labelled));
    batch.tokens.label_weights =
        slice(as_span<float>(memory_.at(buffers_.label_weights, index)), 0, arrays.size(labelled));
  }
  batch.tokens.row_edges = std::move(row_edges);
  if (buffers_.row_shares.bytes > 0)
    batch.tokens.row_shares =
        Matrix(memory_[buffers_.row_shares], NumberType::fp32, job_.global_batch_size(), 2 * job_.model.experts())
            .row_range(rows.front().place, std::ssize(rows));
  return batch;
}

}  // namespace ballast
