#include "trainer/layers/attention_core.h"

namespace ballast {

AttentionCore::AttentionCore(Declarations declarations, AttentionCoreSettings settings, std::array<int64_t, 3> strides)
    : settings_(std::move(settings)),
      attended_(declarations.saved({settings_.query_size()})),
      d_attended_(declarations.scratch({settings_.query_size()})) {
  const AttentionCoreSettings& it = settings_;
  declarations.attention({it.heads, it.key_heads, it.head_size, it.window, it.score_cap == 0, strides});
  declarations.setting("scores", fmt::format("{} {}", it.scale.value_or(0), it.score_cap));
  for (BufferHandle* buffer : {&cached_keys_, &cached_values_})
    *buffer = declarations.cached({.columns = it.key_size(), .rows = declarations.sequence_len()});
  if (it.score_cap > 0) {
    declarations.needs_whole_rows("attention with capped scores");
    capped_.emplace(declarations.inner(), it.head_size, it.window, it.score_cap);
    return;
  }
  const BufferShape by_head{.columns = it.heads, .is_fp32 = true};
  log_sums_ = declarations.saved(by_head);
  if (it.sinks.empty()) return;
  declarations.needs_mixing_kernels();
  sinks_ = declarations.tensor(it.sinks, {it.heads}, DeclaredTensor::Kind::parameter);
  kept_ = declarations.scratch(by_head);
  lost_ = declarations.saved(by_head);
}

AttentionSpec AttentionCore::spec(const Pass& pass) const {
  AttentionSpec spec{settings_.head_size, pass.tokens().sample_edges, settings_.window};
  spec.scale = settings_.scale.value_or(spec.scale);
  return spec;
}

void AttentionCore::attend(const Pass& pass, const Heads& heads) const {
  const std::optional<CacheUse>& cache = pass.tokens().cache;
  if (cache && cache->continues) {
    const int64_t capacity = pass.in_slot(cached_keys_, 0).rows;
    pass.kernels().attention_to_cache(
        heads.queries, pass.whole(cached_keys_), pass.whole(cached_values_), cache->places, pass[attended_],
        sinks_ ? pass[log_sums_] : Matrix(),
        {settings_.head_size, capacity, settings_.window.value_or(capacity), spec(pass).scale, settings_.score_cap});
  } else if (capped_) {
    capped_->forward(pass, heads, pass[attended_], spec(pass));
  } else if (SharedAttention* shared = pass.workplace().shared_attention; shared != nullptr) {
    shared->forward(heads, pass[attended_], pass[log_sums_], spec(pass));
  } else {
    pass.kernels().attention(heads.queries, heads.keys, heads.values, pass[attended_], pass[log_sums_],
                             pass.workplace().attention_workspace, spec(pass));
  }
}

void AttentionCore::forward(const Pass& pass, const Heads& heads) const {
  if (const std::optional<CacheUse>& cache = pass.tokens().cache) {
    pass.kernels().spread_rows(heads.keys, cache->places, pass.whole(cached_keys_));
    pass.kernels().spread_rows(heads.values, cache->places, pass.whole(cached_values_));
  }
  attend(pass, heads);
  if (!sinks_) return;
  pass.kernels().weigh_sinks(pass[log_sums_], pass.values(sinks_), pass[kept_], pass[lost_]);
  pass.kernels().scale_runs(pass[attended_], pass[kept_], pass[attended_], {});
}

// Given an output and sums that count the sinks, the usual backward kernel is right as it is.
void AttentionCore::backward(const Pass& pass, const Heads& heads, const Heads& d_heads) const {
  if (capped_) {
    capped_->backward(pass, heads, pass[d_attended_], d_heads, spec(pass));
    return;
  }
  Kernels& kernels = pass.kernels();
  if (!pass.gradient(sinks_).empty()) {
    kernels.dot_runs(pass[attended_], pass[d_attended_], pass[kept_]);
    kernels.scale_runs(pass[kept_], pass[lost_], pass[kept_], {});
    kernels.add_bias_backward(pass[kept_], pass.gradient(sinks_));
  }
  if (SharedAttention* shared = pass.workplace().shared_attention; shared != nullptr) {
    shared->backward(heads, pass[attended_], pass[log_sums_], pass[d_attended_], d_heads, spec(pass));
    return;
  }
  kernels.attention_backward(heads.queries, heads.keys, heads.values, pass[attended_], pass[log_sums_],
                             pass[d_attended_], d_heads.queries, d_heads.keys, d_heads.values,
                             pass.workplace().attention_workspace, spec(pass));
}

}  // namespace ballast
