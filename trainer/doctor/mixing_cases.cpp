// The cases of the kernels that only experts, sinks, gates and the delta net use.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "trainer/doctor/cases.h"

namespace ballast::doctor {
namespace {

constexpr NumberType fp32 = NumberType::fp32;

// Each function below says what these are for its kernels.
using Sizes = std::array<int64_t, 4>;
using Run = void (*)(Kernels&, Operands&, Sizes);

void scale_and_dot_runs(Kernels& kernels, Operands& make, Sizes sizes) {
  const auto [rows, runs, size, unused] = sizes;
  const Matrix x = make.input(rows, runs * size);
  const Matrix other = make.input(rows, x.columns);
  const Matrix factors = make.input(fp32, rows, runs, {-3, 3});
  const Matrix one_row = make.input(1, runs);
  kernels.fill(make.output(rows, x.columns), 0.75F);
  kernels.dot_runs(x, other, make.output(fp32, rows, runs));
  kernels.scale_runs(x, factors, other, {Write::add, true});
  kernels.scale_runs(x, one_row, x, {});
}

void multiply_and_invert(Kernels& kernels, Operands& make, Sizes sizes) {
  const auto [rows, columns, unused, also_unused] = sizes;
  const Matrix x = make.input(rows, columns);
  const Matrix one_row = make.input(fp32, 1, columns);
  const Matrix each_row = make.input(rows, columns);
  kernels.multiply(x, one_row, make.input(fp32, rows, columns), Write::add);
  kernels.multiply(x, each_row, x, Write::replace);
  const Matrix squares = make.input(fp32, 1, columns, {-1, 9});
  kernels.inverse_root(squares, make.output(fp32, 1, columns));
}

void weigh_sinks(Kernels& kernels, Operands& make, Sizes sizes) {
  make.mark_as_attention();
  const Matrix log_sums = make.input(fp32, sizes[0], sizes[1], {-9, 30});
  const Matrix sinks = make.input(1, sizes[1], {-9, 30});
  const Matrix kept = make.output(fp32, sizes[0], sizes[1]);
  kernels.weigh_sinks(log_sums, sinks, kept, make.output(fp32, sizes[0], sizes[1]));
}

// Whole numbers give many ties.
void route(Kernels& kernels, Operands& make, Sizes sizes) {
  const auto [tokens, experts, chosen, has_ties] = sizes;
  make.mark_as_attention();
  const Matrix logits = make.input(fp32, tokens, experts, {98, 102, has_ties != 0});
  for (const bool plain : {true, false}) {
    const Matrix scales = plain ? Matrix() : make.input(1, experts, {0.5F, 2});
    const std::span<int32_t> choices = make.indices(tokens * chosen, 0, 1);
    const Matrix weights = make.output(fp32, tokens, chosen);
    kernels.route(logits, scales, choices, weights, plain ? Matrix() : make.output(fp32, tokens, 2 * experts),
                  {!plain});
    const Matrix d_weights = make.input(fp32, tokens, chosen);
    const Matrix pulls = plain ? Matrix() : make.input(fp32, 1, experts);
    const Matrix d_logits = make.output(tokens, experts);
    kernels.route_backward(logits, scales, choices, d_weights, pulls, d_logits,
                           plain ? Matrix() : make.output(fp32, tokens, experts), {!plain, 0.7F});
  }
}

// The first and the last expert are another group's.
void sort_and_move_rows(Kernels& kernels, Operands& make, Sizes sizes) {
  const auto [tokens, experts, chosen, columns] = sizes;
  const Indices choices = make.indices(tokens * chosen, 0, static_cast<int32_t>(experts));
  const std::span<int32_t> places = make.indices(tokens * chosen, 0, 1);
  kernels.sort_choices(choices, 1, places, make.indices(experts - 1, 0, 9));
  const Matrix x = make.input(tokens, columns);
  const Matrix sorted = make.input(tokens * chosen, columns);
  kernels.collect_rows(sorted, places, make.output(tokens, columns), Write::replace);
  kernels.collect_rows(sorted, places, make.input(fp32, tokens, columns), Write::add);
  kernels.spread_rows(x, places, sorted);
}

// One expert has most of the rows, two have none, and some rows on both sides are nobody's.
void multiply_by_experts(Kernels& kernels, Operands& make, Sizes sizes) {
  const auto [rows, inputs, outputs, unused] = sizes;
  const std::span<int32_t> edges = make.indices(6, 0, 1);
  const auto end = static_cast<int32_t>(rows - 1);
  std::ranges::copy(std::array{1, 2, 2, end - end / 4, end, end}, edges.begin());
  const Matrix x = make.input(rows, inputs);
  const Matrix weights = make.input(5 * outputs, inputs);
  const Matrix dy = make.input(rows, outputs);
  kernels.multiply_by_experts(x, weights, make.output(rows, outputs), edges, {.transpose_b = true, .scale = -0.7F});
  kernels.multiply_by_experts(dy, weights, make.input(fp32, rows, inputs), edges, {.write = Write::add});
  kernels.multiply_by_experts(dy, x, make.output(fp32, 5 * outputs, inputs), edges, {.transpose_a = true});
}

void activate_pairs(Kernels& kernels, Operands& make, Sizes sizes) {
  make.mark_as_attention();
  const Matrix pairs = make.input(sizes[0], 2 * sizes[1], {-10, 10});
  kernels.activate_pairs(pairs, make.output(sizes[0], sizes[1]));
  kernels.activate_pairs_backward(pairs, make.input(sizes[0], sizes[1]));
}

// The second sample has one token, and the third all but a few.
Indices positions_of(Operands& make, int64_t tokens) {
  const std::span<int32_t> positions = make.indices(tokens, 0, 1);
  for (int32_t token = 0; token < tokens; ++token) positions[token] = token < 3 ? token : std::max(token - 4, 0);
  return positions;
}

void convolve(Kernels& kernels, Operands& make, Sizes sizes) {
  const auto [tokens, columns, width, unused] = sizes;
  make.mark_as_attention();
  const Indices positions = positions_of(make, tokens);
  const Matrix x = make.input(tokens, columns);
  const Matrix taps = make.input(fp32, width, columns);
  const Matrix dy = make.input(fp32, tokens, columns);
  const Matrix dx = make.output(tokens, columns);
  kernels.convolve(x, taps, positions, make.output(fp32, tokens, columns));
  kernels.convolve(x, taps, positions.last(2), make.output(2, columns));
  kernels.convolve_backward(x, taps, positions, dy, dx, make.input(fp32, width, columns));
}

void gate(Kernels& kernels, Operands& make, Sizes sizes) {
  const auto [tokens, heads, unused, nor_this] = sizes;
  make.mark_as_attention();
  const Indices positions = positions_of(make, tokens);
  const Matrix inputs = make.input(fp32, tokens, 2 * heads, {-8, 24});
  const Matrix log_rates = make.input(1, heads, {-4, 1});
  const Matrix d_gates = make.input(fp32, tokens, 2 * heads);
  kernels.delta_gates(inputs, log_rates, positions, make.output(fp32, tokens, 2 * heads));
  kernels.delta_gates_backward(inputs, log_rates, d_gates, make.output(fp32, tokens, heads));
}

// Two value heads share each key head. The decay is slow, so that a wrong state would still show many tokens later.
void delta_rule(Kernels& kernels, Operands& make, Sizes sizes) {
  const auto [tokens, key_heads, key_size, value_size] = sizes;
  if (make.type() != fp32 && tokens > 16) return;  // these kernels have only the one type
  make.mark_as_attention();
  const int64_t heads = 2 * key_heads;
  const DeltaSpec spec{key_size, value_size};
  const float most = 1.5F / std::sqrt(static_cast<float>(key_size));
  const Matrix q = make.input(fp32, tokens, key_heads * key_size);
  const Matrix k = make.input(fp32, tokens, q.columns, {-most, most});
  const Matrix v = make.input(fp32, tokens, heads * value_size);
  const Matrix gates = make.input(fp32, tokens, 2 * heads, {0.9F, 1});
  for (int64_t head = 0; head < heads; ++head) set(gates, 2, head, 0);  // where a sample starts
  const Matrix states = make.output(fp32, heads * key_size, value_size);
  const Matrix residuals = make.output(fp32, tokens, v.columns);
  const Matrix y = make.output(fp32, tokens, v.columns);
  for (const int64_t first : {int64_t{0}, tokens - 2}) {
    const int64_t count = first == 0 ? tokens - 2 : 2;
    const auto own = [&](Matrix all) { return all.row_range(first, count); };
    kernels.delta_rule(own(q), own(k), own(v), own(gates), states, own(residuals), own(y),
                       {key_size, value_size, first > 0});
  }
  const Matrix dy = make.input(fp32, tokens, v.columns);
  const Matrix dq = make.output(fp32, tokens, q.columns);
  const Matrix dk = make.output(fp32, tokens, q.columns);
  const Matrix dv = make.output(fp32, tokens, v.columns);
  kernels.delta_rule_backward(q, k, gates, residuals, dy, dq, dk, dv, make.output(fp32, tokens, 2 * heads),
                              make.workspace(tokens * spec.workspace_columns(heads) * size_of(fp32)), spec);
}

}  // namespace

std::vector<Case> mixing_cases() {
  std::vector<Case> cases;
  // The first two of a kernel's sizes are small, and the last is real.
  const auto add = [&](std::string_view name, Run run, std::initializer_list<Sizes> all) {
    for (const Sizes& it : all) {
      const Size size = &it - all.begin() < 2 ? Size::small : Size::large;
      cases.push_back({fmt::format("{} of {}, {}, {}, {}", name, it[0], it[1], it[2], it[3]),
                       &it + 1 == all.end() ? Size::real : size,
                       [=](Kernels& kernels, Operands& make) { run(kernels, make, it); }, true});
    }
  };
  add("runs", scale_and_dot_runs, {{7, 3, 5}, {5, 2, 16}, {0, 2, 3}, {35, 1, 1041}, {9, 1, 1}, {300, 64, 64}});
  add("multiply", multiply_and_invert, {{7, 5}, {3, 72}, {35, 1041}, {257, 4096}});
  add("sinks", weigh_sinks, {{1, 1}, {7, 6}, {4099, 64}});
  add("route", route, {{9, 5, 2, 1}, {3, 3, 3, 0}, {150, 64, 8, 0}, {37, 7, 1, 1}, {1030, 512, 10, 0}});
  add("sorted rows", sort_and_move_rows, {{9, 5, 2, 11}, {3, 9, 1, 16}, {700, 33, 3, 56}, {1024, 130, 8, 256}});
  add("experts' products", multiply_by_experts,
      {{9, 11, 5}, {21, 16, 24}, {9, 1, 7}, {200, 37, 131}, {390, 136, 16}, {700, 256, 264}});
  add("clamped pairs", activate_pairs, {{5, 11}, {3, 24}, {35, 1040}, {365, 2880}});
  add("convolve", convolve, {{9, 11, 4}, {6, 16, 2}, {300, 120, 4}, {260, 4096, 4}});
  add("delta gates", gate, {{6, 1}, {9, 6}, {4099, 32}});
  add("delta rule", delta_rule, {{5, 1, 6, 10}, {6, 2, 16, 8}, {135, 1, 10, 35}, {70, 2, 40, 16}, {200, 1, 128, 128}});
  return cases;
}

}  // namespace ballast::doctor
