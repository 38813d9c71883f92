#include "trainer/layers/delta_net.h"

namespace ballast {
namespace {

const std::string prefix = "linear_attn.";

// x / sqrt(|x|^2 + 1e-6) for each head, times a factor.
Norm unit_length(int64_t size, float factor) {
  const auto count = static_cast<float>(size);
  return Norm::weightless(1e-6F / count, size, factor / std::sqrt(count));
}

BufferShape floats(int64_t columns, int64_t rows = 0) { return {.columns = columns, .is_fp32 = true, .rows = rows}; }

// transformers has a row of taps for each channel, and the kernels have a row of channels for each tap.
void for_taps(Matrix by_tap, auto by_channel, const auto& work) {
  for (int64_t tap = 0; tap < by_tap.rows; ++tap)
    work(reshaped(by_tap.row_range(tap, 1), 1), by_channel.column_range(tap, 1));
}

}  // namespace

DeltaNet::DeltaNet(DeltaNetSettings settings)
    : settings_(settings),
      query_norm_(unit_length(settings.key_size, 1 / std::sqrt(static_cast<float>(settings.key_size)))),
      key_norm_(unit_length(settings.key_size, 1)),
      output_norm_(prefix + "norm", {NormKind::rms, settings.epsilon}, settings.value_size) {}

void DeltaNet::declare_inputs(Declarations declarations) {
  const int64_t hidden = declarations.hidden_size();
  const int64_t heads = settings_.value_heads;
  wide_ = declarations.saved({channels() + values()});
  narrow_ = declarations.saved({2 * heads});
  if (!settings_.is_fused_by_head) {
    wide_input_ =
        Linear(declarations.inner(), hidden, {{prefix + "in_proj_qkv", channels()}, {prefix + "in_proj_z", values()}});
    narrow_input_ =
        Linear(declarations.inner(), hidden, {{prefix + "in_proj_a", heads}, {prefix + "in_proj_b", heads}});
    return;
  }
  wide_input_ = Linear(declarations.inner(), hidden, {{prefix + "in_proj_qkvz", channels() + values()}});
  narrow_input_ = Linear(declarations.inner(), hidden, {{prefix + "in_proj_ba", 2 * heads}});
  fused_wide_ = declarations.scratch({channels() + values()});
  fused_narrow_ = declarations.scratch({2 * heads});
  regrouped_ = declarations.scratch({std::max(keys(), values())});
}

void DeltaNet::declare(Declarations declarations) {
  using Kind = DeclaredTensor::Kind;
  const int64_t heads = settings_.value_heads;
  declarations.needs_mixing_kernels();
  declarations.needs_whole_rows("a gated delta net");
  declarations.setting("key heads", settings_.key_heads);
  declare_inputs(declarations);
  convolution_ = declarations.tensor(prefix + "conv1d.weight", {channels(), 1, settings_.taps}, Kind::parameter);
  log_rates_ = declarations.tensor(prefix + "A_log", {heads}, Kind::parameter);
  decay_bias_ = declarations.tensor(prefix + "dt_bias", {heads}, Kind::parameter);
  for (Norm* norm : {&query_norm_, &key_norm_, &output_norm_}) norm->declare(declarations.inner());
  output_ = Linear(declarations.inner(), values(), {{prefix + "out_proj", declarations.hidden_size()}});

  states_ = declarations.saved(floats(settings_.value_size, heads * settings_.key_size));
  for (BufferHandle* buffer : {&residuals_, &recalled_}) *buffer = declarations.saved(floats(values()));
  for (BufferHandle* buffer : {&taps_, &d_taps_}) *buffer = declarations.scratch(floats(channels(), settings_.taps));
  for (BufferHandle* buffer : {&convolved_, &activated_, &d_activated_})
    *buffer = declarations.scratch(floats(channels()));
  for (BufferHandle* buffer : {&gate_inputs_, &gates_, &d_gates_}) *buffer = declarations.scratch(floats(2 * heads));
  for (BufferHandle* buffer : {&normed_, &gated_}) *buffer = declarations.scratch({values()});
  units_ = declarations.scratch(floats(2 * keys()));
  workspace_ =
      declarations.scratch(floats(DeltaSpec{settings_.key_size, settings_.value_size}.workspace_columns(heads)));
  d_input_ = declarations.scratch({declarations.hidden_size()});
  cached_states_ = declarations.cached(floats(settings_.value_size, heads * settings_.key_size));
  for (BufferHandle* buffer : {&recent_inputs_, &next_inputs_})
    *buffer = declarations.cached({.columns = channels(), .rows = settings_.taps});
}

Matrix DeltaNet::part(Matrix all, int64_t index) const {
  return index < 2 ? all.column_range(index * keys(), keys())
                   : all.column_range(2 * keys() + (index - 2) * values(), values());
}

// Moves each kind of number out of the projections that are fused by head, or its gradient back into them.
void DeltaNet::regroup(const Pass& pass, bool backward) const {
  const auto move = [&](BufferHandle fused, std::initializer_list<Matrix> kinds) {
    const Matrix by_head = reshaped(pass[fused], pass[fused].columns / settings_.key_heads);
    for (int64_t column = 0; const Matrix& own : kinds) {
      const Matrix dense(pass[regrouped_].bytes(), own.type, own.rows, own.columns);
      const Matrix dense_by_head = reshaped(dense, own.columns / settings_.key_heads);
      const Matrix together = by_head.column_range(column, dense_by_head.columns);
      pass.kernels().convert(backward ? own : together, backward ? dense : dense_by_head);
      pass.kernels().convert(backward ? dense_by_head : dense, backward ? together : own);
      column += together.columns;
    }
  };
  const Matrix wide = pass[wide_];
  const int64_t heads = settings_.value_heads;
  move(fused_wide_, {part(wide, 0), part(wide, 1), part(wide, 2), part(wide, 3)});
  move(fused_narrow_, {pass[narrow_].column_range(heads, heads), pass[narrow_].column_range(0, heads)});
}

void DeltaNet::project(const Pass& pass, ConstMatrix x) const {
  wide_input_.forward(pass, x, pass[fused_wide_ ? fused_wide_ : wide_], Write::replace);
  narrow_input_.forward(pass, x, pass[fused_narrow_ ? fused_narrow_ : narrow_], Write::replace);
  if (fused_wide_) regroup(pass, false);
}

void DeltaNet::convolve(const Pass& pass) const {
  Kernels& kernels = pass.kernels();
  const Tokens& tokens = pass.tokens();
  const Matrix inputs = pass[wide_].column_range(0, channels());
  const int64_t taps = settings_.taps;
  if (!tokens.cache || !tokens.cache->continues)
    kernels.convolve(inputs, pass.whole(taps_), tokens.positions, pass[convolved_]);
  if (!tokens.cache) return;
  for (int64_t sample = 0; const int64_t slot : tokens.cache->slots) {
    const Matrix recent = pass.in_slot(recent_inputs_, slot);
    if (tokens.cache->continues) {
      const Matrix next = pass.in_slot(next_inputs_, slot);
      kernels.convert(recent.row_range(1, taps - 1), next.row_range(0, taps - 1));
      kernels.convert(inputs.row_range(sample, 1), next.row_range(taps - 1, 1));
      kernels.convolve(next, pass.whole(taps_), slice(tokens.positions, sample, 1),
                       pass[convolved_].row_range(sample, 1));
      kernels.convert(next, recent);
    } else {
      const int64_t end = tokens.sample_edges[sample + 1];
      const int64_t count = std::min(taps, end - tokens.sample_edges[sample]);
      pass.workplace().zero(recent.bytes());
      kernels.convert(inputs.row_range(end - count, count), recent.row_range(taps - count, count));
    }
    ++sample;
  }
}

// From the projections to the operands of the delta rule. That is cheaper to repeat than to save.
void DeltaNet::prepare(const Pass& pass) const {
  Kernels& kernels = pass.kernels();
  const Indices positions = pass.tokens().positions;
  for_taps(pass.whole(taps_), pass.values(convolution_),
           [&](Matrix own, ConstMatrix stored) { kernels.convert(stored, own); });
  convolve(pass);
  kernels.activate({}, pass[convolved_], pass[activated_], Activation::silu);
  query_norm_.forward(pass, part(pass[activated_], 0), part(pass[units_], 0), Write::replace);
  key_norm_.forward(pass, part(pass[activated_], 1), part(pass[units_], 1), Write::replace);
  kernels.convert(pass[narrow_], pass[gate_inputs_]);
  kernels.add_bias(pass.values(decay_bias_), pass[gate_inputs_].column_range(0, settings_.value_heads));
  kernels.delta_gates(pass[gate_inputs_], pass.values(log_rates_), positions, pass[gates_]);
}

void DeltaNet::recur(const Pass& pass) const {
  const auto sweep = [&](int64_t first, int64_t end, Matrix states, bool continues) {
    const auto own = [&](BufferHandle buffer) { return pass[buffer].row_range(first, end - first); };
    pass.kernels().delta_rule(part(own(units_), 0), part(own(units_), 1), part(own(activated_), 2), own(gates_), states,
                              own(residuals_), own(recalled_), spec(continues));
  };
  const Tokens& tokens = pass.tokens();
  if (!tokens.cache) {
    sweep(0, tokens.count(), pass.whole(states_), false);
    return;
  }
  for (size_t sample = 0; sample < tokens.cache->slots.size(); ++sample)
    sweep(tokens.sample_edges[sample], tokens.sample_edges[sample + 1],
          pass.in_slot(cached_states_, tokens.cache->slots[sample]), tokens.cache->continues);
}

void DeltaNet::forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const {
  project(pass, x);
  prepare(pass);
  recur(pass);
  output_norm_.forward(pass, pass[recalled_], pass[normed_], Write::replace);
  pass.kernels().activate(part(pass[wide_], 3), pass[normed_], pass[gated_], Activation::swiglu);
  output_.forward(pass, pass[gated_], y, write);
}

// Replaces what `prepare` read of the projections by its gradient.
void DeltaNet::prepare_backward(const Pass& pass) const {
  Kernels& kernels = pass.kernels();
  const Matrix d_activated = pass[d_activated_];
  const Matrix inputs = pass[wide_].column_range(0, channels());
  query_norm_.backward(pass, part(pass[activated_], 0), part(d_activated, 0), part(d_activated, 0), Write::replace);
  key_norm_.backward(pass, part(pass[activated_], 1), part(d_activated, 1), part(d_activated, 1), Write::replace);
  kernels.activate_backward({}, pass[convolved_], d_activated, Activation::silu);
  const Matrix d_taps = pass.gradient(convolution_).empty() ? Matrix() : pass.whole(d_taps_);
  if (!d_taps.empty()) pass.workplace().zero(d_taps.bytes());
  kernels.convolve_backward(inputs, pass.whole(taps_), pass.tokens().positions, pass[convolved_], d_activated, d_taps);
  for_taps(d_taps, pass.gradient(convolution_),
           [&](Matrix own, Matrix stored) { kernels.scale(own, stored, 1, Write::add); });
  kernels.convert(d_activated, inputs);

  const Matrix d_log_rates = pass[gates_].column_range(0, settings_.value_heads);
  kernels.delta_gates_backward(pass[gate_inputs_], pass.values(log_rates_), pass[d_gates_], d_log_rates);
  kernels.add_bias_backward(d_log_rates, pass.gradient(log_rates_));
  kernels.add_bias_backward(pass[d_gates_].column_range(0, settings_.value_heads), pass.gradient(decay_bias_));
  kernels.convert(pass[d_gates_], pass[narrow_]);
}

void DeltaNet::backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const {
  Kernels& kernels = pass.kernels();
  if (pass.is_stale()) project(pass, x);
  prepare(pass);
  if (pass.is_stale()) recur(pass);
  output_norm_.forward(pass, pass[recalled_], pass[normed_], Write::replace);
  output_.start_backward(pass, dy, pass[gated_]);
  kernels.activate_backward(part(pass[wide_], 3), pass[normed_], pass[gated_], Activation::swiglu);
  output_.finish_backward(pass, pass[gated_], dy);
  output_norm_.backward(pass, pass[recalled_], pass[normed_], pass[recalled_], Write::replace);

  const Matrix d_activated = pass[d_activated_];
  kernels.delta_rule_backward(part(pass[units_], 0), part(pass[units_], 1), pass[gates_], pass[residuals_],
                              pass[recalled_], part(d_activated, 0), part(d_activated, 1), part(d_activated, 2),
                              pass[d_gates_], pass[workspace_].bytes(), spec());
  prepare_backward(pass);
  if (fused_wide_) regroup(pass, true);
  narrow_input_.backward(pass.stale(false), x, pass[fused_narrow_ ? fused_narrow_ : narrow_], pass[d_input_],
                         Write::replace);
  wide_input_.backward(pass.stale(false), x, pass[fused_wide_ ? fused_wide_ : wide_], dx, write);
  kernels.scale(pass[d_input_], dx, 1, Write::add);
}

}  // namespace ballast
