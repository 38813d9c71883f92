#include "trainer/optim/optimizer.h"

#include <ranges>

namespace ballast {

void read_result(RankState& rank, const Buffer& buffer, Bytes into) {
  rank.device.synchronize(rank.device.record(rank.optimizer_stream()));
  rank.memory.read(rank.memory[buffer], into);
}

Optimizer::Optimizer(RankState& rank) : rank_(rank) {
  for (const Shard& shard : rank.shards) {
    if (!shard.segment.trainable) continue;
    for (const Tensor& tensor : shard.segment.tensors) {
      Piece& piece = pieces_.emplace_back(Piece{shard, tensor, std::ssize(pieces_), overlap(tensor, shard.range)});
      piece.gradient = piece.of(rank.span_of<float>(shard.buffers.gradient));
      piece.masters = piece.of(rank.span_of<float>(shard.buffers.masters));
    }
  }
  const bool factored = rank.job.config.optimizer.kind == OptimizerConfig::Kind::adafactor;
  rule_ = factored ? make_adafactor(rank, pieces_) : make_adamw(rank);
}

std::vector<double> Optimizer::gradient_squares() {
  const Stream stream = rank_.optimizer_stream();
  const Buffer& totals = rank_.buffers.state.squares;
  rank_.device.zero(stream, rank_.memory[totals]);
  // In the order in which the gradients arrive.
  for (const Piece& piece : std::views::reverse(pieces_)) {
    rank_.device.wait(stream, piece.shard.reduced);
    if (rank_.is_primary())
      rank_.device.kernels(stream).sum_squares({std::as_bytes(piece.gradient), NumberType::fp32},
                                               slice(rank_.span_of<double>(totals), piece.number, 1));
  }
  std::vector<double> of_tensors(pieces_.size());
  read_result(rank_, totals, std::as_writable_bytes(std::span(of_tensors)));
  std::vector<double> of_units(rank_.job.parameters.units.size());
  for (const Piece& piece : pieces_) of_units[piece.shard.segment.unit] += of_tensors[piece.number];
  return of_units;
}

void Optimizer::update(const Update& update) {
  rule_->prepare(pieces_, update);
  int64_t first = 0;
  for (Shard& shard : rank_.shards) {
    if (!shard.segment.trainable) continue;
    update_shard(shard, slice<const Piece>(pieces_, first, std::ssize(shard.segment.tensors)), update);
    first += std::ssize(shard.segment.tensors);
    ++shard.version;
  }
}

void Optimizer::update_shard(Shard& shard, std::span<const Piece> pieces, const Update& update) {
  Device& device = rank_.device;
  const Stream stream = rank_.optimizer_stream();
  const Bytes weights = rank_.memory[shard.buffers.weights];
  const bool crosses_bus = rank_.settings.offload_parameters != rank_.settings.offload_optimizer;
  Bytes copy = shard.buffers.masters == shard.buffers.weights ? Bytes() : weights;
  if (crosses_bus) {
    passage_ = 1 - passage_;
    copy = rank_.memory.at(rank_.buffers.state.updates, passage_).first(weights.size());
    device.wait(stream, passage_free_[passage_]);
  }

  const Matrix copies(copy, shard.segment.format.type);
  for (const Piece& piece : pieces) {
    const double decay = piece.tensor.decays() ? update.learning_rate * rank_.job.config.optimizer.weight_decay : 0;
    if (piece.own.count > 0)
      rule_->apply(piece, update, static_cast<float>(1 - decay),
                   copies.column_range(piece.own.in_range, piece.own.count));
  }
  shard.updated = device.record(stream);
  if (!crosses_bus) return;

  const Stream bus = rank_.settings.offload_optimizer ? Stream::upload : Stream::download;
  device.wait(bus, shard.updated);
  device.copy(bus, copy, weights);
  shard.updated = passage_free_[passage_] = device.record(bus);
}

void Optimizer::finish() { rank_.device.synchronize(rank_.device.record(rank_.optimizer_stream())); }

std::vector<HeldArray> Optimizer::masters() {
  finish();
  std::vector<HeldArray> arrays;
  arrays.reserve(pieces_.size());
  for (const Piece& piece : pieces_)
    arrays.push_back(
        {{piece.tensor.name, checkpoint::weight_field, checkpoint::ElementType::f32, piece.tensor.elements()},
         piece.own.in_tensor,
         std::as_writable_bytes(piece.masters)});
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
