#include "trainer/optim/optimizer.h"

namespace ballast {
namespace {

// An adapter has hundreds of small tensors, and a kernel call for each would take longer than their arithmetic. The
// padding between two tensors is never updated, since a checkpoint doesn't hold it.
bool continues(const Piece& run, const Piece& next) {
  return run.own.in_range + run.own.count == next.own.in_range && run.tensor.decays == next.tensor.decays &&
         run.tensor.rate_factor == next.tensor.rate_factor;
}

OptimizerArrays arrays_in(const Memory& memory, const std::array<Buffer, 6>& buffers, int64_t index) {
  OptimizerArrays arrays;
  std::ranges::transform(buffers, arrays.bytes.begin(), [&](const Buffer& it) { return memory.at(it, index); });
  return arrays;
}

}  // namespace

Optimizer::Optimizer(RankState& rank) : rank_(rank), runs_(rank.shards.size()), is_updated_(rank.shards.size()) {
  for (const Shard& shard : rank.shards) {
    if (!shard.segment.trainable) continue;
    for (const Tensor& tensor : shard.segment.tensors)
      pieces_.push_back({shard, tensor, std::ssize(pieces_), overlap(tensor, shard.range),
                         arrays_in(rank.memory, shard.buffers.optimizer_arrays(), 0)});
  }
  const bool factored = rank.job.config.optimizer.kind == OptimizerConfig::Kind::adafactor;
  rule_ = factored ? make_adafactor(rank, pieces_) : make_adamw(rank);

  for (const Piece& piece : pieces_) {
    if (piece.own.count == 0) continue;
    std::vector<Piece>& runs = runs_[&piece.shard - rank.shards.data()];
    if (rule_->joins_tensors() && !runs.empty() && continues(runs.back(), piece)) {
      runs.back().own.count += piece.own.count;
    } else {
      runs.push_back(piece);
    }
  }
}

void Optimizer::for_runs(const Shard& shard, bool updates, const PieceWork& work) {
  const std::vector<Piece>& runs = runs_[&shard - rank_.shards.data()];
  if (shard.buffers.gradient.place != Place::disk || runs.empty()) {
    std::ranges::for_each(runs, work);
    return;
  }
  const StateBuffers& state = rank_.buffers.state;
  const int64_t chunks = divide_up(shard.range.count, state.chunk_elements);
  const size_t end_of_arrays = updates ? OptimizerArrays().bytes.size() : master_array;
  const auto window_of = [&](int64_t chunk) {
    OptimizerArrays arrays = arrays_in(rank_.memory, state.optimizer_windows, chunk % 2);
    arrays.first = chunk * state.chunk_elements;
    return arrays;
  };
  const auto start = [&](int64_t chunk, bool writes) {
    DiskQueue::Transfers transfers;
    const OptimizerArrays window = window_of(chunk);
    for (size_t array = writes ? master_array : gradient_array; array < end_of_arrays; ++array) {
      const Bytes rest = runs.front().arrays.bytes[array].subspan(chunk * window.bytes[array].size());
      const size_t size = std::min(rest.size(), window.bytes[array].size());
      const Bytes memory = window.bytes[array].first(size);
      transfers.push_back({writes ? memory : rest.first(size), writes ? rest.first(size) : memory});
    }
    return rank_.disk.start(std::move(transfers));
  };
  // The disk writes one window and fills it again while the host works in the other.
  DiskQueue::Ticket next = start(0, false);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    rank_.disk.finish(std::exchange(next, chunk + 1 < chunks ? start(chunk + 1, false) : DiskQueue::Ticket()));
    for (Piece piece : runs) {
      piece.arrays = window_of(chunk);
      const int64_t skipped = std::max<int64_t>(0, piece.arrays.first - piece.own.in_range);
      const int64_t end = std::min(piece.own.count, piece.arrays.first + state.chunk_elements - piece.own.in_range);
      piece.own = {piece.own.in_tensor + skipped, piece.own.in_range + skipped, end - skipped};
      if (piece.own.count > 0) work(piece);
    }
    if (updates) start(chunk, true);
  }
}

void Optimizer::update_early(int unit, const Update& update) {
  for (const int segment : rank_.job.parameters.units[unit].segments) {
    Shard& shard = rank_.shards[segment];
    is_updated_[segment] = shard.segment.trainable && shard.buffers.updates_on_host();
    if (is_updated_[segment]) update_shard(shard, update);
  }
}

void Optimizer::update(const Update& update) {
  rule_->prepare(
      [&](const PieceWork& work) {
        for (const Shard& shard : rank_.shards) for_runs(shard, false, work);
      },
      update);
  for (size_t segment = 0; segment < is_updated_.size(); ++segment)
    if (rank_.shards[segment].segment.trainable && !is_updated_[segment]) update_shard(rank_.shards[segment], update);
  is_updated_.assign(is_updated_.size(), false);
}

// `copy` gets the new weights in their own format, unless it is empty.
void Optimizer::apply(const Shard& shard, const Update& update, Bytes copy) {
  const Matrix copies(copy, shard.segment.format.type);
  for_runs(shard, true, [&](const Piece& piece) {
    const Update own{update.step, update.learning_rate * piece.tensor.rate_factor, update.gradient_scale};
    const double decay = piece.tensor.decays ? own.learning_rate * rank_.job.config.optimizer.weight_decay : 0;
    rule_->apply(piece, own, static_cast<float>(1 - decay), copies.column_range(piece.own.in_range, piece.own.count));
  });
}

void Optimizer::update_shard(Shard& shard, const Update& update) {
  Device& device = rank_.device;
  const Stream stream = shard.optimizer_stream();
  const Bytes weights = rank_.memory[shard.buffers.weights];
  ++shard.version;
  if (!shard.buffers.updates_cross_bus()) {
    const bool is_master = shard.buffers.masters == shard.buffers.weights;
    shard.weights_passage.produce(is_master ? Bytes() : weights, [&](Bytes copy) { apply(shard, update, copy); });
    shard.updated = device.record(stream);
    return;
  }

  const bool on_host = stream == Stream::host;
  Transit& transit = on_host ? from_host_ : from_device_;
  const Buffer& updates = rank_.optimizer_side(stream).updates;
  if (updates.count > 1) transit.turn = 1 - transit.turn;
  const Bytes copy = rank_.memory.at(updates, transit.turn).first(weights.size());
  device.wait(stream, transit.free[transit.turn]);
  apply(shard, update, copy);
  const Stream bus = on_host ? Stream::updates : Stream::download;
  device.follow(bus, stream);
  shard.weights_passage.store(bus, copy, weights);
  shard.updated = transit.free[transit.turn] = device.record(bus);
}

void Optimizer::finish() {
  rank_.disk.finish_all();
  for (const Stream stream : {Stream::compute, Stream::host}) rank_.device.synchronize(rank_.device.record(stream));
}

std::vector<HeldArray> Optimizer::masters() {
  finish();
  std::vector<HeldArray> arrays;
  arrays.reserve(pieces_.size());
  for (const Piece& piece : pieces_)
    arrays.push_back(
        {{piece.tensor.name, checkpoint::weight_field, checkpoint::ElementType::f32, piece.tensor.elements()},
         piece.own.in_tensor,
         std::as_writable_bytes(piece.masters())});
  return arrays;
}

std::vector<HeldArray> Optimizer::state() {
  finish();
  std::vector<HeldArray> arrays;
  for (const Piece& piece : pieces_)
    for (HeldArray& array : rule_->state(piece)) arrays.push_back(std::move(array));
  return arrays;
}

}  // namespace ballast
