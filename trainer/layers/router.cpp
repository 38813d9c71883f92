#include "trainer/layers/router.h"

#include <algorithm>

namespace ballast {
namespace {

// Calls work(a row of the batch's sums, its number of tokens, the first of them in this pass, how many are).
void for_batch_rows(const Pass& pass, int64_t tokens, const auto& work) {
  const std::vector<int32_t>& edges = pass.tokens().row_edges;
  for (int64_t row = 0; row < pass.tokens().row_shares.rows; ++row) {
    const int64_t first = std::max<int64_t>(edges[row] - pass.first_token(), 0);
    const int64_t end = std::min(edges[row + 1] - pass.first_token(), tokens);
    if (first < end) work(pass.tokens().row_shares.row_range(row, 1), edges[row + 1] - edges[row], first, end - first);
  }
}

// How many of a pass's tokens lie in a row of the batch. The rest are fillers, which no router may count.
int64_t count_in_rows(const Pass& pass, int64_t tokens) {
  return std::clamp<int64_t>(pass.tokens().row_edges.back() - pass.first_token(), 0, tokens);
}

}  // namespace

void Router::declare(Declarations declarations) {
  using Kind = DeclaredTensor::Kind;
  RouterSettings& it = settings_;
  if (it.norm) {
    it.norm->declare(declarations.inner());
    normed_ = declarations.scratch({declarations.hidden_size()});
  }
  linear_ = Linear(declarations.inner(), declarations.hidden_size(), {{it.module, it.experts, it.has_bias}},
                   it.is_projection ? Kind::projection : Kind::router);
  if (!it.scales.empty()) scales_ = declarations.tensor(it.scales, {it.experts}, Kind::parameter);
  logits_ = declarations.saved({.columns = it.experts, .is_fp32 = true});
  choices_ = declarations.scratch({.columns = it.chosen, .is_fp32 = true});
  weights_ = declarations.scratch({.columns = it.chosen, .is_fp32 = true});
  shares_ = declarations.scratch({.columns = 2 * it.experts, .is_fp32 = true});
  d_logits_ = declarations.scratch({it.experts});
  declarations.setting("routing", fmt::format("{} {} {}", it.chosen, it.normalises, it.logit_scale));
}

ConstMatrix Router::input(const Pass& pass, ConstMatrix x) const {
  if (!settings_.norm) return x;
  settings_.norm->forward(pass, x, pass[normed_], Write::replace);
  return pass[normed_];
}

void Router::find_logits(const Pass& pass, ConstMatrix x) const {
  linear_.forward(pass, input(pass, x), pass[logits_], Write::replace);
  if (settings_.logit_scale != 1)
    pass.kernels().scale(pass[logits_], pass[logits_], settings_.logit_scale, Write::replace);
}

void Router::choose(const Pass& pass) const {
  const bool counts = !pass.turn().loads.empty() && pass.turn().group == 0;
  const Matrix shares = counts ? pass[shares_] : Matrix();
  pass.kernels().route(pass[logits_], pass.values(scales_), choices(pass), weights(pass), shares,
                       {settings_.normalises});
  if (!counts) return;
  if (const int64_t counted = count_in_rows(pass, shares.rows); counted > 0)
    pass.kernels().add_bias_backward(shares.part(0, counted, settings_.experts, settings_.experts), pass.turn().loads);
  for_batch_rows(pass, shares.rows, [&](Matrix sums, int64_t /*length*/, int64_t first, int64_t count) {
    pass.kernels().add_bias_backward(shares.row_range(first, count), sums);
  });
}

void Router::backward(const Pass& pass, ConstMatrix x, ConstMatrix d_weights, Matrix dx) const {
  const int64_t experts = settings_.experts;
  const Matrix d_logits = pass[d_logits_];
  const Matrix d_scales = pass.gradient(scales_).empty() ? Matrix() : pass[shares_].column_range(0, experts);
  const auto find = [&](ConstMatrix pulls, float pull, int64_t first, int64_t count) {
    const auto own = [&](auto matrix) { return matrix.row_range(first, count); };
    pass.kernels().route_backward(own(pass[logits_]), pass.values(scales_),
                                  slice(choices(pass), first * settings_.chosen, count * settings_.chosen),
                                  own(d_weights), pulls, own(d_logits), own(d_scales), {settings_.normalises, pull});
  };
  if (pass.turn().balance == 0 || pass.turn().group > 0) {
    find({}, 0, 0, x.rows);
  } else {
    for_batch_rows(pass, x.rows, [&](Matrix sums, int64_t length, int64_t first, int64_t count) {
      find(sums.column_range(experts, experts),
           pass.turn().balance * static_cast<float>(experts) / static_cast<float>(length), first, count);
    });
    if (const int64_t counted = count_in_rows(pass, x.rows); counted < x.rows) find({}, 0, counted, x.rows - counted);
  }
  if (!d_scales.empty()) pass.kernels().add_bias_backward(d_scales, pass.gradient(scales_));
  if (settings_.logit_scale != 1) pass.kernels().scale(d_logits, d_logits, settings_.logit_scale, Write::replace);
  linear_.backward(pass.stale(false), input(pass, x), d_logits, dx, Write::replace);
  if (settings_.norm) settings_.norm->backward(pass, x, dx, dx, Write::replace);
}

}  // namespace ballast
