#include "trainer/layers/attention.h"

namespace ballast {

void Attention::declare_projections(const Declarations& declarations) {
  const std::vector<std::string>& modules = settings_.input_modules;
  const bool bias = settings_.has_input_bias;
  const int64_t hidden = declarations.hidden_size();
  if (modules.size() == 1) {
    input_ = Linear(declarations.inner(), hidden, {{modules[0], query_size() + 2 * key_size(), bias}});
  } else {
    input_ = Linear(declarations.inner(), hidden,
                    {{modules[0], query_size(), bias}, {modules[1], key_size(), bias}, {modules[2], key_size(), bias}});
  }
  output_ = Linear(declarations.inner(), query_size(), {{settings_.output_module, hidden, settings_.has_output_bias}});
}

void Attention::declare(Declarations declarations) {
  AttentionSettings& it = settings_;
  if (it.score_cap > 0 && it.rotary && it.rotary->longest_short > 0)
    throw std::logic_error("capped attention needs positions that start at 0, which LongRoPE's may not");
  const int64_t all = query_size() + 2 * key_size();
  const int64_t width = it.is_fused_by_head ? query_size() : all;
  const int64_t normed_width = it.query_norm ? query_size() + key_size() : width;
  core_ = AttentionCore(declarations, it, {normed_width, normed_width, width});
  declare_projections(declarations);
  if (it.rotary) {
    key_table_ = declarations.rotary(*it.rotary);
    query_table_ = declarations.rotary(it.query_rotary.value_or(*it.rotary));
  }

  for (size_t index = 0; index < (it.is_fused_by_head ? 3U : 1U); ++index) {
    projected_[index] = declarations.saved({width});
    d_projected_[index] = declarations.scratch({width});
  }
  if (it.is_fused_by_head) fused_ = declarations.scratch({all});
  if (it.query_norm) {
    it.query_norm->declare(declarations.inner());
    it.key_norm->declare(declarations.inner());
    normed_ = declarations.saved({normed_width});
  }
}

Heads Attention::heads_in(const Pass& pass, const HeadBuffers& buffers) const {
  if (settings_.is_fused_by_head) return {pass[buffers[0]], pass[buffers[1]], pass[buffers[2]]};
  const Matrix all = pass[buffers[0]];
  return {all.column_range(0, query_size()), all.column_range(query_size(), key_size()),
          all.column_range(query_size() + key_size(), key_size())};
}

// Those that are rotated and attended over.
Heads Attention::normed_heads(const Pass& pass) const {
  const Heads projected = heads_in(pass, projected_);
  if (!normed_) return projected;
  return {pass[normed_].column_range(0, query_size()), pass[normed_].column_range(query_size(), key_size()),
          projected.values};
}

// Moves the heads out of a projection that is fused by head, or their gradients back into it.
void Attention::regroup(const Pass& pass, const Heads& heads, bool backward) const {
  const int64_t size = settings_.head_size;
  const int64_t rows = heads.queries.rows * settings_.heads;
  const Matrix fused(pass[fused_].bytes(), heads.queries.type, rows, 3 * size);
  for (int64_t column = 0; const Matrix& own : {heads.queries, heads.keys, heads.values}) {
    const Matrix apart(own.bytes(), own.type, rows, size);
    const Matrix together = fused.column_range(column, size);
    pass.kernels().convert(backward ? apart : together, backward ? together : apart);
    column += size;
  }
}

void Attention::rotate(const Pass& pass, const Heads& heads, bool backward) const {
  if (!settings_.rotary) return;
  const auto turn = [&](Matrix matrix, Handle<Rotary> table) {
    pass.kernels().rotate(matrix, pass.workplace().rotary_tables[table.index], pass.tokens().positions,
                          {settings_.head_size, settings_.rotary->interleaved, backward});
  };
  if (query_table_.index == key_table_.index && !settings_.is_fused_by_head) {
    Matrix side_by_side = heads.queries;
    side_by_side.columns += heads.keys.columns;
    turn(side_by_side, key_table_);
  } else {
    turn(heads.queries, query_table_);
    turn(heads.keys, key_table_);
  }
}

// Fills the saved buffers.
void Attention::attend(const Pass& pass, ConstMatrix x) const {
  const Heads projected = heads_in(pass, projected_);
  const Heads normed = normed_heads(pass);
  input_.forward(pass, x, pass[fused_ ? fused_ : projected_[0]], Write::replace);
  if (fused_) regroup(pass, projected, false);
  if (normed_) {
    settings_.query_norm->forward(pass, projected.queries, normed.queries, Write::replace);
    settings_.key_norm->forward(pass, projected.keys, normed.keys, Write::replace);
  }
  rotate(pass, normed, false);
  core_.forward(pass, normed);
}

void Attention::forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const {
  attend(pass, x);
  output_.forward(pass, core_.output(pass), y, write);
}

void Attention::backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const {
  if (pass.is_stale()) attend(pass, x);
  output_.backward(pass, core_.output(pass), dy, core_.d_output(pass), Write::replace);
  const Heads d_heads = heads_in(pass, d_projected_);
  core_.backward(pass, normed_heads(pass), d_heads);
  rotate(pass, d_heads, true);
  if (normed_) {
    const Heads projected = heads_in(pass, projected_);
    settings_.query_norm->backward(pass, projected.queries, d_heads.queries, d_heads.queries, Write::replace);
    settings_.key_norm->backward(pass, projected.keys, d_heads.keys, d_heads.keys, Write::replace);
  }
  if (fused_) regroup(pass, d_heads, true);
  input_.backward(pass.stale(false), x, pass[fused_ ? fused_ : d_projected_[0]], dx, write);
}

}  // namespace ballast
