#include "trainer/layers/capped_attention.h"

#include <algorithm>

#include "trainer/plan/limits.h"

namespace ballast {

// Consecutive queries of one head, and all the keys that any of them sees.
struct CappedAttention::Band {
  template <typename View>
  View of_queries(View matrix) const {
    return matrix.part(first, end - first, head * head_size, head_size);
  }
  Matrix of_keys(Matrix matrix, int64_t own_head) const {
    return matrix.part(first_key, end - first_key, own_head * head_size, head_size);
  }
  Matrix of_scores(Matrix matrix) const { return matrix.part(0, end - first, 0, end - first_key); }

  int64_t first, end, first_key;
  int64_t head, key_head, head_size;
};

CappedAttention::CappedAttention(Declarations declarations, int64_t head_size, std::optional<int64_t> window, float cap)
    : cap_(cap),
      band_rows_(std::min<int64_t>(512, round_up(divide_up(declarations.sequence_len(), 2), product_alignment))) {
  const int64_t farthest = std::min(declarations.sequence_len(), window.value_or(declarations.sequence_len()));
  const int64_t keys = round_up(farthest, product_alignment) + band_rows_ + product_alignment;
  scores_ = declarations.scratch({.columns = keys, .is_fp32 = true, .rows = band_rows_});
  d_weights_ = declarations.scratch({.columns = keys, .is_fp32 = true, .rows = band_rows_});
  weights_ = declarations.scratch({.columns = keys, .rows = band_rows_});
  d_scores_ = declarations.scratch({.columns = keys, .rows = band_rows_});
  d_keys_ = declarations.scratch({.columns = head_size, .is_fp32 = true});
  d_values_ = declarations.scratch({.columns = head_size, .is_fp32 = true});
}

std::vector<CappedAttention::Band> CappedAttention::bands_of(const Heads& heads, int64_t key_head,
                                                             const AttentionSpec& spec) const {
  const int64_t group = heads.queries.columns / heads.keys.columns;
  const int64_t tokens = heads.queries.rows;
  std::vector<Band> bands;
  for (int64_t first = 0; first < tokens; first += band_rows_) {
    const int64_t sample_start = *std::prev(std::ranges::upper_bound(spec.sample_edges, first));
    int64_t first_key = std::max(sample_start, first + 1 - spec.window.value_or(tokens));
    first_key -= first_key % product_alignment;  // so that the number of keys suits tensor cores
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head)
      bands.push_back({first, std::min(first + band_rows_, tokens), first_key, head, key_head, spec.head_size});
  }
  return bands;
}

// On the way back, it also turns the weights' gradient into that of the scores.
void CappedAttention::find_weights(const Pass& pass, const Heads& heads, const Band& band, const AttentionSpec& spec,
                                   bool backward) const {
  const auto tile = [&](BufferHandle buffer) { return band.of_scores(pass.whole(buffer)); };
  pass.kernels().matmul(band.of_queries(heads.queries), band.of_keys(heads.keys, band.key_head), tile(scores_),
                        {.transpose_b = true, .scale = spec.scale});
  pass.kernels().capped_softmax(tile(scores_), slice(pass.tokens().positions, band.first, band.end - band.first),
                                backward ? tile(d_weights_) : Matrix(), tile(weights_),
                                backward ? tile(d_scores_) : Matrix(),
                                {band.first - band.first_key, spec.window.value_or(heads.queries.rows), cap_});
}

void CappedAttention::forward(const Pass& pass, const Heads& heads, Matrix y, const AttentionSpec& spec) const {
  for (int64_t key_head = 0; key_head < heads.keys.columns / spec.head_size; ++key_head) {
    for (const Band& band : bands_of(heads, key_head, spec)) {
      find_weights(pass, heads, band, spec, false);
      pass.kernels().matmul(band.of_scores(pass.whole(weights_)), band.of_keys(heads.values, key_head),
                            band.of_queries(y), {});
    }
  }
}

void CappedAttention::backward(const Pass& pass, const Heads& heads, ConstMatrix dy, const Heads& d_heads,
                               const AttentionSpec& spec) const {
  Kernels& kernels = pass.kernels();
  for (int64_t key_head = 0; key_head < heads.keys.columns / spec.head_size; ++key_head) {
    for (const BufferHandle sums : {d_keys_, d_values_}) pass.workplace().zero(pass[sums].bytes());
    for (const Band& band : bands_of(heads, key_head, spec)) {
      const auto tile = [&](BufferHandle buffer) { return band.of_scores(pass.whole(buffer)); };
      kernels.matmul(band.of_queries(dy), band.of_keys(heads.values, key_head), tile(d_weights_),
                     {.transpose_b = true});
      find_weights(pass, heads, band, spec, true);
      kernels.matmul(tile(d_scores_), band.of_keys(heads.keys, key_head), band.of_queries(d_heads.queries),
                     {.scale = spec.scale});
      kernels.matmul(tile(d_scores_), band.of_queries(heads.queries), band.of_keys(pass[d_keys_], 0),
                     {.transpose_a = true, .scale = spec.scale, .write = Write::add});
      kernels.matmul(tile(weights_), band.of_queries(dy), band.of_keys(pass[d_values_], 0),
                     {.transpose_a = true, .write = Write::add});
    }
    kernels.convert(pass[d_keys_], d_heads.keys.column_range(key_head * spec.head_size, spec.head_size));
    kernels.convert(pass[d_values_], d_heads.values.column_range(key_head * spec.head_size, spec.head_size));
  }
}

}  // namespace ballast
