#include "trainer/inference/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "io/random.h"
#include "trainer/kernels/vector_math.h"

namespace ballast {
namespace {

// Returns the least weight in the smallest set of tokens that has `top_p` of the `total` weight. The tokens that are
// too light to be in that set, which are nearly all, aren't sorted.
float least_kept(std::span<const float> weights, float total, double top_p) {
  if (top_p >= 1) return 0;
  const double floor = (1 - top_p) * total / static_cast<double>(weights.size());
  std::vector<float> heavy;
  std::ranges::copy_if(weights, std::back_inserter(heavy),
                       [&](float weight) { return weight >= std::min(floor, 1.0); });
  std::ranges::sort(heavy, std::greater());
  double sum = 0;
  for (const float weight : heavy) {
    sum += weight;
    if (sum >= top_p * total) return weight;
  }
  return heavy.back();
}

}  // namespace

// Each token waits for a random time, whose mean is the inverse of its weight, and the first to arrive wins. The usual
// walk along the summed probabilities would let an error in any earlier token move the draw.
int32_t choose_token(std::span<const float> logits, const Sampling& sampling, uint64_t key) {
  const int64_t count = std::ssize(logits);
  const float largest = vector::max(logits.data(), count);
  auto chosen = static_cast<int32_t>(std::ranges::find(logits, largest) - logits.begin());
  if (sampling.temperature == 0) return chosen;

  std::vector<float> weights(logits.size());
  vector::affine(logits.data(), 1, -largest, weights.data(), count);
  vector::affine(weights.data(), static_cast<float>(1 / sampling.temperature), 0, weights.data(), count);
  const float total = vector::exponentiate(weights.data(), 0, weights.data(), count);
  const float least = least_kept(weights, total, sampling.top_p);
  double earliest = std::numeric_limits<double>::infinity();
  for (int32_t id = 0; id < count; ++id) {
    if (weights[id] < least) continue;
    const double draw = (static_cast<double>(mix(key, id) >> 12U) + 0.5) * 0x1p-52;
    // The wait is -log(1 - draw), which is at least `draw`, so few tokens need the logarithm.
    if (!(draw < earliest * weights[id])) continue;
    if (const double arrival = -std::log1p(-draw) / weights[id]; arrival < earliest) {
      earliest = arrival;
      chosen = id;
    }
  }
  return chosen;
}

}  // namespace ballast
