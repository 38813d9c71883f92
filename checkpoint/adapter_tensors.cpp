#include "checkpoint/adapter_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace ballast::checkpoint {
namespace {

constexpr std::string_view peft_prefix = "base_model.model.";
constexpr std::string_view a_suffix = ".lora_A.weight";
constexpr std::string_view b_suffix = ".lora_B.weight";
constexpr int64_t tile = 1024;

}  // namespace

AdapterTensors::AdapterTensors(const Reader& reader) {
  const RunInfo& run = reader.manifest().run;
  for (const TensorInfo& tensor : run.tensors) {
    const std::string name = tensor.name.starts_with(peft_prefix) ? tensor.name.substr(peft_prefix.size()) : "";
    const bool is_a = name.ends_with(a_suffix);
    const bool is_matrix = is_a || name.ends_with(b_suffix);
    const std::string module = name.substr(0, is_matrix ? name.size() - a_suffix.size() : name.rfind('.'));
    const auto saves_it = [&](const std::string& saved) { return module.ends_with(saved); };
    if (!is_matrix && std::ranges::any_of(run.adapter->saved_modules, saves_it)) {
      whole[name] = &tensor;
      continue;
    }
    const auto targets_it = [&](const std::string& target) { return ("." + module).ends_with("." + target); };
    if (!is_matrix || std::ranges::none_of(run.adapter->target_modules, targets_it)) {
      throw InputError("{}: {} is not a LoRA matrix of one of the adapter's target modules.", text_of(reader.folder()),
                       tensor.name);
    }
    if (tensor.shape.size() != 2 || tensor.shape[is_a ? 0 : 1] != run.adapter->rank) {
      throw InputError("{}: {} has the shape {}, which doesn't fit the adapter's rank of {}.", text_of(reader.folder()),
                       tensor.name, format_shape(tensor.shape), run.adapter->rank);
    }
    LoraPair& pair = pairs[module + ".weight"];
    (is_a ? pair.a : pair.b) = &tensor;
  }
  for (const auto& [weight, pair] : pairs) {
    if (pair.a == nullptr || pair.b == nullptr) {
      throw InputError("{}: the adapter has only one of the two LoRA matrices for {}.", text_of(reader.folder()),
                       weight);
    }
  }
}

Merger::Merger(Reader& reader) : reader_(reader) {
  const AdapterInfo& adapter = *reader.manifest().run.adapter;
  const auto rank = static_cast<double>(adapter.rank);
  scale_ = static_cast<float>(adapter.alpha / (adapter.rank_stabilized ? std::sqrt(rank) : rank));
}

void Merger::add(const LoraPair& pair, int64_t first, std::span<float> weights) {
  if (loaded_ != &pair) {
    load(*pair.a, a_);
    load(*pair.b, b_);
    loaded_ = &pair;
  }
  const int64_t rank = pair.a->shape[0];
  const int64_t columns = pair.a->shape[1];
  while (!weights.empty()) {
    const int64_t column = first % columns;
    const int64_t count = std::min({tile, columns - column, std::ssize(weights)});
    std::array<float, tile> sum{};
    for (int64_t k = 0; k < rank; ++k) {
      const float factor = b_[first / columns * rank + k];
      const float* row = &a_[k * columns + column];
      for (int64_t at = 0; at < count; ++at) sum[at] += factor * row[at];
    }
    for (int64_t at = 0; at < count; ++at) weights[at] += scale_ * sum[at];
    first += count;
    weights = weights.subspan(count);
  }
}

void Merger::load(const TensorInfo& tensor, std::vector<float>& into) {
  into.resize(element_count(tensor.shape));
  reader_.read(tensor.name, weight_field, 0, std::as_writable_bytes(std::span(into)));
}

}  // namespace ballast::checkpoint
