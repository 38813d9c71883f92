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
      : rank_(rank), buffers_(rank.buffers.state), pieces_(pieces), squares_(pieces.size()) {
    int64_t used = 0;
    for (const Piece& piece : pieces) {
      starts_.push_back(used);
      used += piece.tensor.rows() + piece.tensor.columns();
    }
    std::ranges::fill(rank.span_of<float>(buffers_.factor_statistics), 0.0F);
  }

  void prepare(const std::function<void(const PieceWork&)>& for_gradients, const Update& update) override {
    const auto sums = rank_.span_of<float>(buffers_.factor_sums);
    // Replicas hold the same gradients, which must be summed once.
    const auto total = [&]<typename T>(Buffer OptimizerSide::* buffer, std::span<T> into, const PieceWork& add) {
      for (const Stream stream : streams) rank_.device.zero(stream, rank_.memory[rank_.optimizer_side(stream).*buffer]);
      if (rank_.is_primary()) for_gradients(add);
      std::ranges::fill(into, T());
      for (const Stream stream : streams) add_result(stream, rank_.optimizer_side(stream).*buffer, into);
      rank_.world.sum(into);
    };
    total(&OptimizerSide::factors, sums, [&](const Piece& piece) {
      kernels_of(piece).factored_sums(piece.gradient(), factors_of(piece), spec_of(piece, update));
    });

    for (const Piece& piece : pieces_) turn_sums_into_factors(piece, update.step);
    for (const Stream stream : streams)
      if (const Bytes factors = rank_.memory[rank_.optimizer_side(stream).factors]; !factors.empty())
        rank_.memory.write(std::as_bytes(sums), factors);

    total(&OptimizerSide::squares, std::span(squares_), [&](const Piece& piece) {
      kernels_of(piece).factored_norm(piece.gradient(), factors_of(piece),
                                      slice(rank_.span_of<double>(side_of(piece).squares), piece.number, 1),
                                      spec_of(piece, update));
    });
  }

  void apply(const Piece& piece, const Update& update, float decay, Matrix copy) override {
    const double size = std::sqrt(squares_[piece.number] / static_cast<double>(piece.tensor.elements()));
    kernels_of(piece).factored_update(piece.gradient(), factors_of(piece), piece.masters(), copy,
                                      spec_of(piece, update), decay,
                                      static_cast<float>(update.learning_rate / std::max(1.0, size)));
  }

  std::vector<HeldArray> state(const Piece& piece) const override {
    const std::span<float> statistics = part(piece, buffers_.factor_statistics);
    return {{{piece.tensor.name, "exp_avg_sq_factors", checkpoint::ElementType::f32, std::ssize(statistics)},
             0,
             std::as_writable_bytes(statistics),
             true}};
  }

 private:
  static constexpr std::array streams{Stream::compute, Stream::host};

  const OptimizerSide& side_of(const Piece& piece) const {
    return rank_.optimizer_side(piece.shard.optimizer_stream());
  }
  Kernels& kernels_of(const Piece& piece) const { return rank_.device.kernels(piece.shard.optimizer_stream()); }
  std::span<float> factors_of(const Piece& piece) const { return part(piece, side_of(piece).factors); }

  // A part at a time, so that it takes no memory that the plan hasn't counted.
  template <typename T>
  void add_result(Stream stream, Buffer result, std::span<T> sums) const {
    std::array<T, 16384> values{};
    for (int64_t left = result.bytes; left > 0; left -= result.bytes, result.offset += result.bytes) {
      result.bytes = std::min<int64_t>(left, sizeof values);
      rank_.read_result(stream, result, std::as_writable_bytes(std::span(values)));
      const auto own = sums.first(result.bytes / sizeof(T));
      std::ranges::transform(own, values, own.begin(), std::plus());
      sums = sums.subspan(own.size());
    }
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
  std::span<const Piece> pieces_;
  std::vector<int64_t> starts_;  // of each tensor's statistics
  std::vector<double> squares_;  // of each tensor's update
};

}  // namespace

std::unique_ptr<UpdateRule> make_adafactor(RankState& rank, std::span<const Piece> pieces) {
  return std::make_unique<Adafactor>(rank, pieces);
}

}  // namespace ballast
