#include "trainer/layers/split_attention.h"

namespace ballast {

void SplitAttention::declare_keys(Declarations declarations) {
  SplitAttentionSettings& it = settings_;
  std::vector<Projection> projections{{it.input_modules[1], it.key_size(), it.has_input_bias}};
  if (!it.has_keys_as_values) projections.push_back({it.input_modules[2], it.key_size(), it.has_input_bias});
  key_input_ = Linear(declarations.inner(), declarations.hidden_size(), projections);
  it.key_norm->declare(declarations.inner());
  if (it.value_norm) it.value_norm->declare(declarations.inner());
  projected_keys_ = declarations.saved({std::ssize(projections) * it.key_size()});
  if (!shared_) keys_ = declarations.saved({2 * it.key_size()});
  d_input_ = declarations.scratch({declarations.hidden_size()});
}

void SplitAttention::declare(Declarations declarations) {
  SplitAttentionSettings& it = settings_;
  const int64_t hidden = declarations.hidden_size();
  const int64_t width = (it.has_gate ? 2 : 1) * it.query_size();
  declarations.needs_mixing_kernels();
  core_ = AttentionCore(declarations, it, {it.query_size(), 2 * it.key_size(), 2 * it.key_size()});
  table_ = declarations.rotary(*it.rotary);
  if (it.sharing != Sharing::none) {
    shared_ = declarations.carried(it.shared_name, 2 * it.key_size());
    d_shared_ = declarations.carried("the gradient of " + it.shared_name, 2 * it.key_size());
  }
  query_input_ = Linear(declarations.inner(), hidden, {{it.input_modules[0], width, it.has_input_bias}});
  it.query_norm->declare(declarations.inner());
  if (has_own_keys()) declare_keys(declarations);
  output_ = Linear(declarations.inner(), it.query_size(), {{it.output_module, hidden, it.has_output_bias}});
  projected_queries_ = declarations.saved({width});
  queries_ = declarations.saved({it.query_size()});
  if (it.has_gate) gated_ = declarations.scratch({it.query_size()});
  d_queries_ = declarations.scratch({it.query_size()});
  d_keys_ = declarations.scratch({2 * it.key_size()});
}

Matrix SplitAttention::projected_part(const Pass& pass, int64_t part) const {
  const int64_t size = settings_.head_size;
  return reshaped(pass[projected_queries_], (settings_.has_gate ? 2 : 1) * size).column_range(part * size, size);
}

// Keys that serve as values too are one matrix.
Heads SplitAttention::side_by_side(Matrix queries, Matrix keys_and_values) const {
  const int64_t size = settings_.key_size();
  return {queries, keys_and_values.column_range(0, size),
          keys_and_values.column_range(keys_and_values.columns - size, size)};
}

Heads SplitAttention::heads(const Pass& pass) const {
  return side_by_side(pass[queries_], shared_ ? pass[shared_] : pass[keys_]);
}

void SplitAttention::rotate(const Pass& pass, Matrix heads, bool backward) const {
  pass.kernels().rotate(heads, pass.workplace().rotary_tables[table_.index], pass.tokens().positions,
                        {settings_.head_size, settings_.rotary->interleaved, backward});
}

// Fills the saved buffers.
void SplitAttention::attend(const Pass& pass, ConstMatrix x) const {
  const Heads own = heads(pass);
  query_input_.forward(pass, x, pass[projected_queries_], Write::replace);
  settings_.query_norm->forward(pass, projected_part(pass, 0), by_head(own.queries), Write::replace);
  rotate(pass, own.queries, false);
  if (has_own_keys()) {
    const Heads projected = side_by_side({}, pass[projected_keys_]);
    key_input_.forward(pass, x, pass[projected_keys_], Write::replace);
    settings_.key_norm->forward(pass, projected.keys, own.keys, Write::replace);
    rotate(pass, own.keys, false);
    settings_.value_norm ? settings_.value_norm->forward(pass, projected.values, own.values, Write::replace)
                         : pass.kernels().convert(projected.values, own.values);
  }
  core_.forward(pass, own);
}

void SplitAttention::forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const {
  attend(pass, x);
  if (gated_)
    pass.kernels().activate(projected_part(pass, 1), by_head(core_.output(pass)), by_head(pass[gated_]),
                            Activation::sigmoid_gate);
  output_.forward(pass, gated_ ? pass[gated_] : core_.output(pass), y, write);
}

// It leaves the input's gradient through the keys and values in a buffer, as the queries still need the input.
void SplitAttention::find_keys_gradient(const Pass& pass, ConstMatrix x, const Heads& d_heads) const {
  const Heads projected = side_by_side({}, pass[projected_keys_]);
  rotate(pass, d_heads.keys, true);
  if (settings_.value_norm)
    settings_.value_norm->backward(pass, projected.values, d_heads.values, d_heads.values, Write::replace);
  settings_.key_norm->backward(pass, projected.keys, d_heads.keys, projected.keys, Write::replace);
  pass.kernels().scale(d_heads.values, projected.values, 1, settings_.has_keys_as_values ? Write::add : Write::replace);
  key_input_.backward(pass.stale(false), x, pass[projected_keys_], pass[d_input_], Write::replace);
}

// Each projection's buffer is replaced by its gradient.
void SplitAttention::backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const {
  Kernels& kernels = pass.kernels();
  if (pass.is_stale()) attend(pass, x);
  if (gated_) {
    output_.start_backward(pass, dy, pass[gated_]);
    kernels.convert(core_.output(pass), core_.d_output(pass));
    kernels.activate_backward(projected_part(pass, 1), by_head(core_.d_output(pass)), by_head(pass[gated_]),
                              Activation::sigmoid_gate);
    output_.finish_backward(pass, pass[gated_], dy);
  } else {
    output_.backward(pass, core_.output(pass), dy, core_.d_output(pass), Write::replace);
  }
  const Heads d_heads = side_by_side(pass[d_queries_], pass[d_keys_]);
  core_.backward(pass, heads(pass), d_heads);

  if (settings_.sharing == Sharing::gives) kernels.scale(pass[d_shared_], pass[d_keys_], 1, Write::add);
  if (has_own_keys()) {
    find_keys_gradient(pass, x, d_heads);
  } else {
    kernels.scale(pass[d_keys_], pass[d_shared_], 1,
                  settings_.sharing == Sharing::takes_last ? Write::replace : Write::add);
  }
  rotate(pass, d_heads.queries, true);
  settings_.query_norm->backward(pass, projected_part(pass, 0), by_head(d_heads.queries), projected_part(pass, 0),
                                 Write::replace);
  query_input_.backward(pass.stale(false), x, pass[projected_queries_], dx, write);
  if (has_own_keys()) kernels.scale(pass[d_input_], dx, 1, Write::add);
}

}  // namespace ballast
