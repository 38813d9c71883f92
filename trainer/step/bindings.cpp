#include "trainer/step/bindings.h"

#include "io/hash.h"

namespace ballast {

namespace {

std::vector<TokenRows::Run> runs_of(std::span<const int64_t> ids) {
  std::vector<TokenRows::Run> runs;
  for (int64_t row = 0; row < std::ssize(ids); ++row) {
    if (row == 0 || ids[row] != ids[row - 1] + 1) runs.push_back({ids[row], row, 0});
    ++runs.back().count;
  }
  return runs;
}

}  // namespace

Bindings::Bindings(RankState& rank, SharedAttention& shared_attention)
    : rank_(rank),
      workplace_{.kernels = rank.device.kernels(Stream::compute),
                 .zero = [&device = rank.device](Bytes bytes) { device.zero(Stream::compute, bytes); },
                 .sizes = rank.buffers.activations.sizes,
                 .storage_type = rank.job.storage_type,
                 .expansion = rank.memory[rank.buffers.activations.expanded_weights],
                 .attention_workspace = rank.memory[rank.buffers.activations.attention_workspace]} {
  workplace_.lora_dropout = static_cast<float>(rank.job.config.dropout());
  workplace_.noise_alpha = static_cast<float>(rank.job.config.neftune_noise_alpha.value_or(0));
  for (const Segment& segment : rank.job.parameters.segments)
    for (const Tensor& tensor : segment.tensors)
      if (!tensor.ids.empty()) token_runs_[&tensor] = runs_of(tensor.ids);
  if (rank.row_group.size() > 1) workplace_.shared_attention = &shared_attention;
  if (workplace_.sizes.tokens == 0) return;
  write_rotary_tables();
  bind_buffers();
}

void Bindings::write_rotary_tables() {
  constexpr int64_t rows_at_once = 256;
  std::vector<float> values;
  for (size_t index = 0; const Rotary& rotary : rank_.job.model.rotaries()) {
    const Matrix table(rank_.memory[rank_.buffers.activations.rotary_tables[index++]], NumberType::fp32,
                       rotary.table_rows(rank_.job.config.data.sequence_len), rotary.table_columns());
    for (int64_t first = 0; first < table.rows; first += rows_at_once) {
      const Matrix rows = table.row_range(first, std::min(rows_at_once, table.rows - first));
      values.resize(static_cast<size_t>(rows.rows * rows.columns));
      rotary.write_table(first, values);
      rank_.memory.write(std::as_bytes(std::span(values)), rows.bytes());
    }
    workplace_.rotary_tables.emplace_back(table);
  }
}

void Bindings::bind_buffers() {
  const ActivationBuffers& planned = rank_.buffers.activations;
  const Bytes scratch = rank_.memory[planned.scratch];
  int64_t used = 0;
  Bytes cache_left = rank_.memory[planned.cached];
  for (size_t part = 0; part < rank_.job.model.parts().size(); ++part) {
    const BufferLayout layout = layout_of(rank_.job, rank_.settings, part, planned.sizes);
    std::vector<std::vector<BoundBuffer>>& own = buffers_.emplace_back();
    const Bytes cached = slice(cache_left, 0, layout.cached_bytes());
    cache_left = cache_left.subspan(cached.size());
    if (is_recomputed(rank_.settings, part)) {
      own.push_back(layout.bind(rank_.memory[planned.recomputed], scratch, cached));
      continue;
    }
    for (int64_t batch = 0; batch < planned.hidden.count; ++batch, used += layout.saved_bytes())
      own.push_back(layout.bind(slice(rank_.memory[planned.saved], used, layout.saved_bytes()), scratch, cached));
  }
}

std::vector<Weights> Bindings::weights_of(size_t part, const GatheredWeights& weights,
                                          const Gradients* gradients) const {
  const Parameters& parameters = rank_.job.parameters;
  const auto bind = [&](TensorId id) {
    if (!id) return Weight();
    const Tensor& tensor = parameters[id];
    const Format format = parameters.segments[id.segment].format;
    return Weight{.bytes = weights.bytes(id),
                  .quantization = format.quantization,
                  .type = format.type,
                  .rows = tensor.rows(),
                  .columns = tensor.columns(),
                  .expands = rank_.job.expands(format, rank_.world.rank()),
                  .gradient = gradients != nullptr ? gradients->matrix(id) : Matrix(),
                  .write = gradients != nullptr && gradients->is_unwritten(id) ? Write::replace : Write::add,
                  .name_hash = tensor.is_adapter() ? checksum(tensor.name) : 0};
  };
  std::vector<Weights> all;
  all.reserve(parameters.parts[part].tensors.size());
  for (const PlacedTensor& it : parameters.parts[part].tensors) {
    Weights& own =
        all.emplace_back(bind(it.base), bind(it.lora_a), bind(it.lora_b), bind(it.magnitudes), it.lora_scale);
    if (!it.token_rows) continue;
    own.tokens = {bind(it.token_rows), Matrix(weights.bytes(it.base), own.base.type, own.base.rows, own.base.columns),
                  token_runs_.at(&parameters[it.token_rows])};
  }
  return all;
}

Pass Bindings::pass(size_t part, std::span<Weights> weights, const MicroBatch& batch) const {
  const bool recomputed = is_recomputed(rank_.settings, part);
  return {workplace_, weights, buffers_[part][recomputed ? 0 : batch.index], batch.tokens, recomputed};
}

}  // namespace ballast
