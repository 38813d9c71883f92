#include "checkpoint/adapter_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "trainer/model/adapter.h"
#include "trainer/model/adapter_variants.h"
#include "trainer/model/parameter_adapters.h"

namespace ballast::checkpoint {
namespace {

constexpr std::string_view peft_prefix = "base_model.model.";
constexpr std::string_view a_suffix = ".lora_A.weight";
constexpr std::string_view b_suffix = ".lora_B.weight";
constexpr int64_t tile = 1024;

bool is_target(const AdapterInfo& adapter, const std::string& module) {
  const auto ends_it = [&](const std::string& target) { return ("." + module).ends_with("." + target); };
  return std::ranges::any_of(adapter.target_modules, ends_it) ||
         std::ranges::count(adapter.target_parameters, module, own_module_of) > 0;
}

// Experts may have twice the adapter's.
bool has_rank(const Shape& shape, bool is_a, bool is_of_experts, int64_t rank) {
  if (shape.size() != (is_of_experts ? 3U : 2U)) return false;
  const int64_t own = shape[shape.size() - (is_a ? 2 : 1)];
  return own == rank || (is_of_experts && own == 2 * rank);
}

AdapterShape shape_of(const AdapterInfo& adapter, const std::string& module) {
  return {adapter.ranks.contains(module) ? adapter.ranks.at(module) : adapter.rank,
          adapter.alphas.contains(module) ? adapter.alphas.at(module) : adapter.alpha};
}

void require_whole_pairs(const AdapterTensors& adapter, const Reader& reader) {
  for (const auto& [weight, pair] : adapter.pairs) {
    if (pair.a.parts.empty() || pair.b.parts.empty()) {
      throw InputError("{}: the adapter has only one of the two LoRA matrices for {}.", text_of(reader.folder()),
                       weight);
    }
    if (reader.manifest().run.adapter->has_magnitudes && pair.magnitudes.shape != Shape{pair.b.shape[0]})
      throw InputError("{}: the adapter lacks a magnitude for each row of {}.", text_of(reader.folder()), weight);
  }
}

}  // namespace

void TokenRows::write_over(Reader& reader, int64_t first, std::span<float> table) const {
  const int64_t columns = rows.shape[1];
  for (int64_t row = 0; row < std::ssize(ids); ++row) {
    const int64_t begin = std::max(first, ids[row] * columns);
    const int64_t end = std::min(first + std::ssize(table), (ids[row] + 1) * columns);
    if (begin < end) rows.read(reader, begin + (row - ids[row]) * columns, table.subspan(begin - first, end - begin));
  }
}

Shape LoraPair::weight_shape() const {
  Shape shape = b.shape;
  shape.back() = a.shape.back();
  if (is_transposed) std::swap(shape[1], shape[2]);
  return shape;
}

AdapterTensors::AdapterTensors(const Reader& reader) {
  const RunInfo& run = reader.manifest().run;
  for (const WholeTensor& tensor : whole_tensors(reader)) {
    const std::string name = tensor.name.starts_with(peft_prefix) ? tensor.name.substr(peft_prefix.size()) : "";
    const bool is_a = name.ends_with(a_suffix);
    const bool is_matrix = is_a || name.ends_with(b_suffix);
    const std::string module = name.substr(0, is_matrix ? name.size() - a_suffix.size() : name.rfind('.'));
    if (run.adapter->has_magnitudes && tensor.name == magnitudes_tensor(module)) {
      pairs[module + ".weight"].magnitudes = tensor;
      continue;
    }
    const auto& tokens = run.adapter->trained_tokens;
    if (const auto table =
            std::ranges::find(tokens, tensor.name, [](const auto& it) { return token_rows_tensor(it.first); });
        table != tokens.end() && tensor.shape.size() == 2 && tensor.shape[0] == std::ssize(table->second)) {
      token_rows[table->first + ".weight"] = {tensor, table->second};
      continue;
    }
    const auto saves_it = [&](const std::string& saved) { return module.ends_with(saved); };
    if (!is_matrix && std::ranges::any_of(run.adapter->saved_modules, saves_it)) {
      whole[name] = tensor;
      continue;
    }
    if (!is_matrix || !is_target(*run.adapter, module)) {
      throw InputError("{}: {} is not a LoRA matrix of one of the adapter's target modules.", text_of(reader.folder()),
                       tensor.name);
    }
    const bool is_of_experts = std::ranges::count(run.adapter->target_parameters, module) > 0;
    const AdapterShape shape = shape_of(*run.adapter, module);
    if (!has_rank(tensor.shape, is_a, is_of_experts, shape.rank)) {
      throw InputError("{}: {} has the shape {}, which doesn't fit the adapter's rank of {}.", text_of(reader.folder()),
                       tensor.name, format_shape(tensor.shape), shape.rank);
    }
    LoraPair& pair = pairs[is_of_experts ? module : module + ".weight"];
    (is_a ? pair.a : pair.b) = tensor;
    pair.scale = static_cast<float>(shape.scale(run.adapter->rank_stabilized));
  }
  require_whole_pairs(*this, reader);
}

std::vector<TensorSource> peft_tensors(Reader& reader, const AdapterTensors& adapter, NumberType type,
                                       Rounding rounding) {
  std::vector<TensorSource> tensors;
  const auto add = [&](std::string name, Shape shape, const WholeTensor& tensor) {
    tensors.push_back({std::move(name), std::move(shape), type,
                       [&reader, tensor](int64_t first, std::span<float> into) { tensor.read(reader, first, into); },
                       rounding});
  };
  for (const WholeTensor& tensor : whole_tensors(reader))
    if (tensor.shape.size() != 3) add(tensor.name, tensor.shape, tensor);

  const auto held = std::make_shared<std::vector<float>>();  // the B that is being written
  for (const auto& [parameter, pair] : adapter.pairs) {
    if (!pair.is_of_experts()) continue;
    const std::string module = peft_module_of(parameter, reader.manifest().run.adapter->target_parameters);
    const int64_t experts = pair.b.shape[0];
    const int64_t outputs = pair.b.shape[1];
    const int64_t rank = pair.rank();
    add(lora_tensor(module, 'A'), {experts * rank, pair.a.shape[2]}, pair.a);
    const auto read = [=, &reader, b = pair.b](int64_t first, std::span<float> into) {
      if (first == 0) {
        held->resize(element_count(b.shape));
        b.read(reader, 0, *held);
      }
      for (int64_t at = first; float& value : into) {
        value = (*held)[(at % experts * outputs + at / experts / rank) * rank + at / experts % rank];
        ++at;
      }
    };
    tensors.push_back({lora_tensor(module, 'B'), {outputs, rank * experts}, type, read, rounding});
  }
  return tensors;
}

void Merger::read(const LoraPair& pair, const BaseReader& base, int64_t first, std::span<float> into) {
  if (loaded_ != &pair) {
    left_ = load(pair.is_transposed ? pair.a : pair.b, pair.is_transposed);
    right_ = load(pair.is_transposed ? pair.b : pair.a, pair.is_transposed);
    find_row_factors(pair, base);
    loaded_ = &pair;
  }
  base(first, into);
  add_product(pair, first, into);
  if (row_factors_.empty()) return;
  for (const int64_t columns = pair.a.shape.back(); float& weight : into) weight *= row_factors_[first++ / columns];
}

// A piece may hold only a part of a row, so the rows' norms take a pass of their own.
void Merger::find_row_factors(const LoraPair& pair, const BaseReader& base) {
  row_factors_ = pair.magnitudes.parts.empty() ? std::vector<float>() : load(pair.magnitudes, false);
  std::vector<float> row(pair.a.shape.back());
  for (int64_t first = 0; float& factor : row_factors_) {
    base(first, row);
    add_product(pair, first, row);
    const double square =
        std::transform_reduce(row.begin(), row.end(), 0.0, std::plus(), [](double x) { return x * x; });
    factor = square > 0 ? static_cast<float>(factor / std::sqrt(square)) : 0;
    first += std::ssize(row);
  }
}

void Merger::add_product(const LoraPair& pair, int64_t first, std::span<float> weights) const {
  const int64_t rank = pair.rank();
  const Shape shape = pair.weight_shape();
  const int64_t columns = shape.back();
  const int64_t rows_each = shape[shape.size() - 2];
  while (!weights.empty()) {
    const int64_t column = first % columns;
    const int64_t count = std::min({tile, columns - column, std::ssize(weights)});
    std::array<float, tile> sum{};
    for (int64_t k = 0; k < rank; ++k) {
      const float factor = left_[first / columns * rank + k];
      const float* row = &right_[(first / columns / rows_each * rank + k) * columns + column];
      for (int64_t at = 0; at < count; ++at) sum[at] += factor * row[at];
    }
    for (int64_t at = 0; at < count; ++at) weights[at] += pair.scale * sum[at];
    first += count;
    weights = weights.subspan(count);
  }
}

std::vector<float> Merger::load(const WholeTensor& tensor, bool transposed) {
  std::vector<float> values(element_count(tensor.shape));
  tensor.read(reader_, 0, values);
  if (!transposed) return values;
  const int64_t rows = tensor.shape[1];
  const int64_t columns = tensor.shape[2];
  std::vector<float> turned(values.size());
  for (int64_t at = 0; at < std::ssize(values); ++at)
    turned[(at / columns / rows * columns + at % columns) * rows + at / columns % rows] = values[at];
  return turned;
}

}  // namespace ballast::checkpoint
