#include "trainer/step/routing.h"

#include <algorithm>
#include <numeric>

namespace ballast {

void RoutingCounts::start(const std::vector<Row>& rows, double loss_scale) {
  if (model_.experts() == 0) return;
  int64_t tokens = 0;
  for (const Row& row : rows) tokens += count_tokens(row);
  per_token_ = 1 / static_cast<double>(tokens * model_.mixtures() * model_.mixtures());
  balance_ = static_cast<float>(loss_scale * model_.design().balance_weight * per_token_);
  for (const Buffer& buffer : {buffers_.expert_loads, buffers_.row_shares})
    if (buffer.bytes > 0) rank_.device.zero(Stream::compute, rank_.memory[buffer]);
}

MixtureTurn RoutingCounts::forward_turn(int64_t block) const {
  if (buffers_.expert_loads.bytes == 0) return {};
  return {.loads = Matrix(rank_.memory[buffers_.expert_loads], NumberType::fp32, model_.layers(), model_.experts())
                       .row_range(block, 1)};
}

std::vector<float> RoutingCounts::read(const Buffer& buffer) const {
  std::vector<float> values(buffer.bytes / sizeof(float));
  if (!values.empty()) rank_.memory.read(rank_.memory[buffer], std::as_writable_bytes(std::span(values)));
  return values;
}

// Each block's loads, and then the loss. The other ranks' rows are zero here, and a shared row counts once.
std::vector<double> RoutingCounts::take(const std::vector<Row>& rows) const {
  const int64_t experts = model_.experts();
  if (experts == 0) return {};
  std::vector<double> own(static_cast<size_t>(model_.layers() * experts + 1));
  std::ranges::copy(read(buffers_.expert_loads), own.begin());
  const std::vector<float> shares = read(rank_.row_group.index() == 0 ? buffers_.row_shares : Buffer());
  for (int64_t row = 0; !shares.empty() && row < std::ssize(rows); ++row) {
    const auto probabilities = shares.begin() + row * 2 * experts;
    own.back() += std::inner_product(probabilities, probabilities + experts, probabilities + experts, 0.0) *
                  static_cast<double>(experts) * per_token_ / static_cast<double>(count_tokens(rows[row]));
  }
  return own;
}

RoutingMetrics RoutingCounts::metrics_of(std::span<const double> sums) const {
  if (sums.empty()) return {};
  const auto loads = sums.first(sums.size() - 1);
  const double choices = std::accumulate(loads.begin(), loads.end(), 0.0) / static_cast<double>(model_.mixtures());
  return {model_.design().balance_weight > 0 ? std::optional(sums.back()) : std::nullopt,
          std::ranges::max(loads) / choices};
}

}  // namespace ballast
