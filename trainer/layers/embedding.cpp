#include "trainer/layers/embedding.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace ballast {

Embedding::Embedding(Declarations declarations, EmbeddingSettings settings, std::vector<int64_t> shape,
                     DeclaredTensor::Kind kind)
    : settings_(std::move(settings)),
      takes_noise_(kind == DeclaredTensor::Kind::table),
      table_(declarations.tensor(settings_.module + ".weight", std::move(shape), kind)) {
  declarations.setting("padding", settings_.padding_id.value_or(-1));
  declarations.setting("scale", settings_.scale);
}

void Embedding::apply_scale(const Pass& pass, Matrix rows) const {
  float scale = settings_.scale;
  if (settings_.rounds_scale) {
    const NumberType type = pass.workplace().storage_type;
    std::array<std::byte, sizeof scale> room{};
    const Bytes wide = std::as_writable_bytes(std::span(&scale, 1));
    const Bytes rounded = slice<std::byte>(room, 0, size_of(type));
    convert(wide, NumberType::fp32, rounded, type);
    convert(rounded, type, wide, NumberType::fp32);
  }
  if (scale != 1) pass.kernels().scale(rows, rows, scale, Write::replace);
}

// transformers divides NEFTune's noise by the length of a padded batch. Here it is the sample's own, as in the paper.
void Embedding::add_noise(const Pass& pass, Matrix rows) const {
  const Tokens& tokens = pass.tokens();
  if (!takes_noise_ || !tokens.dropout_seed || pass.workplace().noise_alpha == 0) return;
  // The noise is added to the module's output, and only Gemma's scale is a part of that module.
  const float alpha = pass.workplace().noise_alpha * (settings_.rounds_scale ? 1 : settings_.scale);
  const auto own_place = [&](int32_t edge) {
    return std::clamp<int64_t>(edge + tokens.row_edges.front(), 0, rows.rows);
  };
  for (size_t sample = 1; sample < tokens.sample_edges.size(); ++sample) {
    const int64_t first = own_place(tokens.sample_edges[sample - 1]);
    const int64_t count = own_place(tokens.sample_edges[sample]) - first;
    const int64_t size = (tokens.sample_edges[sample] - tokens.sample_edges[sample - 1]) * rows.columns;
    if (count > 0)
      pass.kernels().add_noise(slice(tokens.dropout_keys, first, count), rows.row_range(first, count),
                               {*tokens.dropout_seed, alpha / std::sqrt(static_cast<float>(size))});
  }
}

void Embedding::forward(const Pass& pass, Matrix hidden) const {
  pass.weights(table_).tokens.put_in_table(pass.kernels());
  pass.kernels().gather_rows(pass.values(table_), pass.tokens().ids, hidden);
  apply_scale(pass, hidden);
  add_noise(pass, hidden);
}

void Embedding::backward(const Pass& pass, Matrix gradient) const {
  const Matrix of_rows = pass.weights(table_).tokens.rows.gradient;
  if (pass.gradient(table_).empty() && of_rows.empty()) return;
  apply_scale(pass, gradient);
  if (of_rows.empty()) {
    pass.kernels().scatter_rows(gradient, pass.tokens().ids, pass.gradient(table_), settings_.padding_id.value_or(-1));
  } else {
    pass.kernels().scatter_rows(gradient, pass.tokens().trained_rows, of_rows, -1);
  }
}

}  // namespace ballast
