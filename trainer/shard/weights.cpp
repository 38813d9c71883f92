#include "trainer/shard/weights.h"

namespace ballast {

GatheredWeights::GatheredWeights(RankState& rank)
    : rank_(rank), slots_(rank.job.parameters.units.size()), copies_(rank.shards.size()) {}

Event GatheredWeights::gather(const Shard& shard, const Slot& slot) {
  const Bytes whole = rank_.memory[shard.buffers.gathered];
  if (whole.empty()) return shard.updated;  // the shard is all of it

  Device& device = rank_.device;
  const Format format = shard.segment.format;
  const Bytes own = rank_.memory[shard.buffers.weights];
  const Stream arrival = shard.buffers.weights.place == Place::device ? Stream::network : Stream::upload;
  device.wait(arrival, slot.released);  // the slot's last unit may still be computing
  device.wait(arrival, shard.updated);
  shard.weights_passage.load(arrival, own, slice(whole, format.bytes_of(shard.range.first), std::ssize(own)));

  device.follow(Stream::network, arrival);
  std::vector<int64_t> edges = shard.edges;
  for (int64_t& edge : edges) edge = format.bytes_of(edge);
  rank_.communicator_of(shard.segment).gather(whole, std::move(edges));
  return device.record(Stream::network);
}

void GatheredWeights::prefetch(int unit) {
  Slot& slot = slot_of(unit);
  for (const int segment : rank_.job.parameters.units[unit].segments) {
    const Shard& shard = rank_.shards[segment];
    if (slot.unit != unit || copies_[segment].version != shard.version)
      copies_[segment] = {shard.version, gather(shard, slot)};
  }
  slot.unit = unit;
}

void GatheredWeights::acquire(int unit) {
  prefetch(unit);
  for (const int segment : rank_.job.parameters.units[unit].segments)
    rank_.device.wait(Stream::compute, copies_[segment].ready);
}

void GatheredWeights::release(int unit) { slot_of(unit).released = rank_.device.record(Stream::compute); }

Bytes GatheredWeights::bytes(TensorId id) const {
  const Shard& shard = rank_.shards[id.segment];
  const Tensor& tensor = rank_.job.parameters[id];
  const Format format = shard.segment.format;
  const Bytes whole = rank_.memory[shard.buffers.gathered.bytes > 0 ? shard.buffers.gathered : shard.buffers.weights];
  return slice(whole, format.bytes_of(tensor.offset), format.bytes_of(tensor.elements()));
}

}  // namespace ballast
