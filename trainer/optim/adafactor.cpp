// Adafactor as transformers' Trainer sets it up: no momentum, the learning rate as given, updates clipped to a root
// mean square of 1. Its statistics are small, so every rank keeps all of them on the host. A vector counts as a matrix
// of one row, for which the factored estimate is exact.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "trainer/optim/update_rule.h"

namespace ballast {
namespace {

constexpr double decay_exponent = -0.8;
constexpr double least_square = 1e-30;

class Adafactor final : public UpdateRule {
 public:
  Adafactor(RankState& rank, std::span<const Piece> pieces)
      : rank_(rank),
        buffers_(rank.buffers.state),
        kernels_(rank.device.kernels(rank.optimizer_stream())),
        squares_(pieces.size()) {
    int64_t used = 0;
    for (const Piece& piece : pieces) {
      starts_.push_back(used);
      used += piece.tensor.rows() + piece.tensor.columns();
    }
    std::ranges::fill(rank.span_of<float>(buffers_.factor_statistics), 0.0F);
  }

  void prepare(std::span<const Piece> pieces, const Update& update) override {
    Device& device = rank_.device;
    const Bytes sums = rank_.memory[buffers_.factor_sums];
    device.zero(rank_.optimizer_stream(), rank_.memory[buffers_.factors]);
    for (const Piece& piece : counted(pieces))
      kernels_.factored_sums(piece.gradient, part(piece, buffers_.factors), spec_of(piece, update));
    read_result(rank_, buffers_.factors, sums);
    rank_.world.sum(as_span<float>(sums));

    for (const Piece& piece : pieces) turn_sums_into_factors(piece, update.step);
    rank_.memory.write(sums, rank_.memory[buffers_.factors]);

    device.zero(rank_.optimizer_stream(), rank_.memory[buffers_.squares]);
    for (const Piece& piece : counted(pieces))
      kernels_.factored_norm(piece.gradient, part(piece, buffers_.factors),
                             slice(rank_.span_of<double>(buffers_.squares), piece.number, 1), spec_of(piece, update));
    read_result(rank_, buffers_.squares, std::as_writable_bytes(std::span(squares_)));
    rank_.world.sum(squares_);
  }

  void apply(const Piece& piece, const Update& update, float decay, Matrix copy) override {
    const double size = std::sqrt(squares_[piece.number] / static_cast<double>(piece.tensor.elements()));
    kernels_.factored_update(piece.gradient, part(piece, buffers_.factors), piece.masters, copy, spec_of(piece, update),
                             decay, static_cast<float>(update.learning_rate / std::max(1.0, size)));
  }

  std::vector<HeldArray> state(const Piece& piece) const override {
    const std::span<float> statistics = part(piece, buffers_.factor_statistics);
    return {{{piece.tensor.name, "exp_avg_sq_factors", checkpoint::ElementType::f32, std::ssize(statistics)},
             0,
             std::as_writable_bytes(statistics),
             true}};
  }

 private:
  // Replicas hold the same gradients, which must be summed once.
  std::span<const Piece> counted(std::span<const Piece> pieces) const {
    return rank_.is_primary() ? pieces : pieces.first(0);
  }

  std::span<float> part(const Piece& piece, const Buffer& buffer) const {
    return slice(rank_.span_of<float>(buffer), starts_[piece.number], piece.tensor.rows() + piece.tensor.columns());
  }

  static FactoredSpec spec_of(const Piece& piece, const Update& update) {
    return {piece.own.in_tensor, piece.tensor.rows(), piece.tensor.columns(),
            static_cast<float>(update.gradient_scale)};
  }

  void turn_sums_into_factors(const Piece& piece, int64_t step) const {
    const int64_t rows = piece.tensor.rows();
    const std::span<float> values = part(piece, buffers_.factor_sums);
    const std::span<float> statistics = part(piece, buffers_.factor_statistics);
    const double weight = std::pow(static_cast<double>(step), decay_exponent);
    for (int64_t index = 0; index < std::ssize(values); ++index) {
      const auto terms = static_cast<double>(index < rows ? piece.tensor.columns() : rows);
      statistics[index] =
          static_cast<float>((1 - weight) * statistics[index] + weight * (values[index] / terms + least_square));
    }
    const double row_mean =
        std::accumulate(statistics.begin(), statistics.begin() + rows, 0.0) / static_cast<double>(rows);
    for (int64_t index = 0; index < std::ssize(values); ++index)
      values[index] = static_cast<float>(std::sqrt((index < rows ? row_mean : 1.0) / statistics[index]));
  }

  RankState& rank_;
  const StateBuffers& buffers_;
  Kernels& kernels_;
  std::vector<int64_t> starts_;  // of each tensor's statistics
  std::vector<double> squares_;  // of each tensor's update
};

}  // namespace

std::unique_ptr<UpdateRule> make_adafactor(RankState& rank, std::span<const Piece> pieces) {
  return std::make_unique<Adafactor>(rank, pieces);
}

}  // namespace ballast
