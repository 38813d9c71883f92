#include "trainer/layers/head.h"

#include <algorithm>

#include "trainer/plan/limits.h"

namespace ballast {

Head::Head(Declarations declarations, Norm norm, const HeadSettings& settings, int64_t vocab_size)
    : norm_(std::move(norm)), vocab_size_(vocab_size), scale_(settings.scale), cap_(settings.cap) {
  const int64_t hidden = declarations.hidden_size();
  labelled_ = declarations.scratch({hidden});
  Declarations chunk = declarations.inner(Height::chunk);
  output_ = Linear(chunk.inner(), hidden, {{settings.module, vocab_size, settings.has_bias}},
                   DeclaredTensor::Kind::table, settings.scale);
  norm_.declare(chunk.inner());
  normed_ = chunk.scratch({hidden});
  d_normed_ = chunk.scratch({.columns = hidden, .is_fp32 = true});
  const int64_t padded = round_up(vocab_size, product_alignment);  // so that every row of logits is aligned
  logits_ = chunk.scratch({.columns = padded, .is_fp32 = true});
  d_logits_ = chunk.scratch({.columns = padded, .need = BufferShape::Need::in_half_precision});
  declarations.setting("logits", fmt::format("{} {}", settings.scale, settings.cap));
}

Matrix Head::logits(const Pass& pass, Matrix hidden, int64_t first) const {
  const int64_t rows = std::min(pass.workplace().sizes.chunk, std::ssize(pass.tokens().labelled) - first);
  const Pass chunk = pass.part(first, rows);
  const Matrix logits = chunk[logits_].column_range(0, vocab_size_);
  pass.kernels().gather_rows(hidden, slice(pass.tokens().labelled, first, rows), chunk[labelled_]);
  output_.first_weights(pass).tokens.put_in_table(pass.kernels());
  norm_.forward(chunk, chunk[labelled_], chunk[normed_], Write::replace);
  output_.forward(chunk, chunk[normed_], logits, Write::replace);
  return logits;
}

void Head::run(const Pass& pass, Matrix hidden, std::span<double> totals, std::optional<float> gradient_scale) const {
  Kernels& kernels = pass.kernels();
  const Tokens& tokens = pass.tokens();
  const Matrix labelled = pass.whole(labelled_).row_range(0, std::ssize(tokens.labelled));
  kernels.gather_rows(hidden, tokens.labelled, labelled);
  if (gradient_scale) pass.workplace().zero(hidden.bytes());
  const TokenRows& trained = output_.first_weights(pass).tokens;
  trained.put_in_table(kernels);

  for (int64_t first = 0; first < labelled.rows; first += pass.workplace().sizes.chunk) {
    const int64_t rows = std::min(pass.workplace().sizes.chunk, labelled.rows - first);
    const Pass chunk = pass.part(first, rows);
    const Matrix x = labelled.row_range(first, rows);
    const Matrix logits = chunk[logits_].column_range(0, vocab_size_);
    const Matrix d_logits = chunk[d_logits_].empty() ? logits : chunk[d_logits_].column_range(0, vocab_size_);
    norm_.forward(chunk, x, chunk[normed_], Write::replace);
    output_.forward(chunk, chunk[normed_], logits, Write::replace);
    const auto own = [&](auto numbers, bool is_used) {
      return is_used && !numbers.empty() ? slice(numbers, first, rows) : decltype(numbers)();
    };
    kernels.cross_entropy(logits, own(tokens.targets, true), own(tokens.label_weights, gradient_scale.has_value()),
                          gradient_scale ? d_logits : Matrix(), own(tokens.label_losses, !gradient_scale), totals,
                          {gradient_scale.value_or(0), cap_});
    if (!gradient_scale) continue;
    for (const auto& [id, row, count] : trained.runs)
      kernels.matmul(d_logits.column_range(id, count), chunk[normed_], trained.rows.gradient.row_range(row, count),
                     {.transpose_a = true, .scale = scale_, .write = Write::add});
    output_.backward(chunk, chunk[normed_], d_logits, chunk[d_normed_], Write::replace);
    norm_.backward(chunk, x, chunk[d_normed_], x, Write::replace);
    kernels.scatter_rows(x, slice(tokens.labelled, first, rows), hidden, -1);
  }
}

}  // namespace ballast
