#include "trainer/shard/gradients.h"

#include <ranges>

namespace ballast {
namespace {

constexpr int64_t float_bytes = sizeof(float);

bool sums_in_place(const Shard& shard) { return shard.buffers.whole_gradient.bytes == 0; }

}  // namespace

Gradients::Gradients(RankState& rank)
    : rank_(rank),
      passage_(rank.passage_through(rank.buffers.state.gradient_windows)),
      released_(rank.job.parameters.units.size()) {
  for (int unit = 0, trained = 0; unit < std::ssize(released_); ++unit)
    square_places_.push_back(trainable_shard(unit) != nullptr ? trained++ : -1);
}

Shard* Gradients::trainable_shard(int unit) const {
  for (const int segment : rank_.job.parameters.units[unit].segments)
    if (rank_.shards[segment].segment.trainable) return &rank_.shards[segment];
  return nullptr;
}

Bytes Gradients::whole_of(const Shard& shard) const {
  return rank_.memory[sums_in_place(shard) ? shard.buffers.gradient : shard.buffers.whole_gradient];
}

Bytes Gradients::own_part_of(const Shard& shard) const {
  return slice(whole_of(shard), shard.range.first * float_bytes, shard.range.count * float_bytes);
}

void Gradients::clear(const Shard& shard, Stream stream, bool spares_matrices) {
  const Bytes whole = whole_of(shard);
  int64_t done = 0;
  const auto zero_up_to = [&](int64_t end) {
    if (end > done) rank_.device.zero(stream, slice(whole, done, end - done));
  };
  for (const Tensor& tensor : shard.segment.tensors) {
    // An adapter's are so small that one call for them all is cheaper.
    if (!spares_matrices || tensor.role != Tensor::Role::base || !tensor.is_multiplied) continue;
    zero_up_to(tensor.offset * float_bytes);
    done = (tensor.offset + tensor.elements()) * float_bytes;
    unwritten_.push_back(&tensor);
  }
  zero_up_to(std::ssize(whole));
}

bool Gradients::is_unwritten(TensorId id) const {
  return std::ranges::count(unwritten_, &rank_.job.parameters[id]) > 0;
}

void Gradients::begin(int unit, WavePosition wave, bool is_replaced) {
  const Shard* shard = trainable_shard(unit);
  if (shard == nullptr) return;
  Device& device = rank_.device;
  const bool spares_matrices = is_replaced && wave.first && rank_.job.parameters.is_block(unit);
  if (sums_in_place(*shard)) {
    if (wave.first) clear(*shard, Stream::compute, spares_matrices);
    return;
  }
  device.wait(Stream::upload, slot_released(unit));  // the slot's last unit may still be on its way out
  clear(*shard, Stream::upload, spares_matrices);
  // Starting from the earlier waves' sum lets the reduction do the adding, wherever the shard is kept.
  if (!wave.first) passage_.load(Stream::upload, rank_.memory[shard->buffers.gradient], own_part_of(*shard));
  device.follow(Stream::compute, Stream::upload);
}

void Gradients::reduce(int unit, WavePosition wave) {
  Shard* shard = trainable_shard(unit);
  if (shard == nullptr) return;
  Device& device = rank_.device;
  unwritten_.clear();
  const auto whole = as_span<float>(whole_of(*shard));
  device.follow(Stream::network, Stream::compute);
  // Replicas keep their own sums until the last wave, so only that one crosses between them.
  if (wave.last && rank_.groups.trainable.size() < rank_.world.size()) {
    rank_.all_ranks->all_reduce(slice(whole, 0, shard->segment.elements));
  } else {
    rank_.trainable_ranks->reduce(whole, shard->edges);
  }
  const bool to_host = shard->buffers.updates_on_host();
  const Stream departure = to_host ? Stream::download : Stream::network;
  device.follow(departure, Stream::network);
  // The host takes a gradient's norm as it arrives, so that one on its way to a disk needn't be read again for that.
  const Passage::HostWork measure = [&](Bytes arrived) { sum_squares(*shard, arrived); };
  if (!sums_in_place(*shard))
    passage_.store(departure, own_part_of(*shard), rank_.memory[shard->buffers.gradient],
                   to_host && wave.last ? measure : nullptr);
  shard->reduced = slot_released(unit) = device.record(departure);
}

// The padding between tensors has a gradient of 0, so one call covers them all. Only one of several replicas counts.
void Gradients::sum_squares(const Shard& shard, ConstBytes gradient) {
  const Stream stream = shard.optimizer_stream();
  const auto total =
      slice(rank_.span_of<double>(rank_.optimizer_side(stream).squares), square_places_[shard.segment.unit], 1);
  rank_.device.zero(stream, std::as_writable_bytes(total));
  if (rank_.is_primary()) rank_.device.kernels(stream).sum_squares({gradient, NumberType::fp32}, total);
}

std::vector<double> Gradients::squares() {
  // In the order in which the gradients arrive.
  for (const Shard& shard : std::views::reverse(rank_.shards)) {
    if (!shard.segment.trainable || shard.buffers.updates_on_host()) continue;
    rank_.device.wait(Stream::compute, shard.reduced);
    sum_squares(shard, rank_.memory[shard.buffers.gradient]);
  }
  std::vector<double> of_units(square_places_.size());
  for (const Stream stream : {Stream::compute, Stream::host}) {
    const Buffer& totals = rank_.optimizer_side(stream).squares;
    if (totals.bytes == 0) continue;
    std::vector<double> sums(totals.bytes / sizeof(double));
    rank_.read_result(stream, totals, std::as_writable_bytes(std::span(sums)));
    for (const Shard& shard : rank_.shards)
      if (shard.segment.trainable && shard.optimizer_stream() == stream)
        of_units[shard.segment.unit] = sums[square_places_[shard.segment.unit]];
  }
  return of_units;
}

Matrix Gradients::matrix(TensorId id) const {
  if (!rank_.shards[id.segment].segment.trainable) return {};
  const Tensor& tensor = rank_.job.parameters[id];
  const Bytes bytes =
      slice(whole_of(rank_.shards[id.segment]), tensor.offset * float_bytes, tensor.elements() * float_bytes);
  return {bytes, NumberType::fp32, tensor.rows(), tensor.columns()};
}

}  // namespace ballast
