#include "trainer/plan/parameters.h"

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/whole_tensors.h"
#include "io/error.h"
#include "io/regex.h"
#include "io/weights/quantized.h"
#include "trainer/layers/expert_linear.h"
#include "trainer/model/adapter.h"
#include "trainer/model/adapter_variants.h"
#include "trainer/model/parameter_adapters.h"
#include "trainer/plan/limits.h"

namespace ballast {
namespace {

using Kind = DeclaredTensor::Kind;

// The part of a tensor, or of its adapter, that belongs to a declared tensor's group of experts.
Tensor part_of(const DeclaredTensor& it, const std::string& name, const Shape& shape, Tensor::Role role) {
  Tensor tensor{name, shape, role, {name, shape}};
  tensor.is_multiplied = it.kind == Kind::projection || it.kind == Kind::router || it.kind == Kind::experts;
  tensor.decays = it.kind != Kind::norm && !name.ends_with("bias");
  if (it.group.number < 0) return tensor;
  tensor.name = checkpoint::name_of_part(name, it.group.first, it.group.count);
  tensor.shape[0] = it.group.count;
  tensor.whole.first = element_count(shape) / shape[0] * it.group.first;
  return tensor;
}

class Builder {
 public:
  Builder(const Architecture& model, const Config& config, NumberType trainable, NumberType frozen)
      : model_(model),
        config_(config),
        adapted_(adapter_shapes(model, config)),
        adapted_parameters_(adapted_parameters(model, config)),
        saved_(saved_modules(model, config)),
        tokens_(trained_tokens(model, config)),
        trainable_{.type = trainable},
        frozen_type_(frozen) {
    // `generate` freezes a whole model by giving it an adapter with no targets.
    if (config.lora) return;
    for (const std::string& pattern : config.unfrozen_parameters)
      unfrozen_.emplace_back(pattern, unfreezing_regex(pattern));
    result_.idle_patterns = config.unfrozen_parameters;
  }

  Parameters build() && {
    // PEFT trains a copy of a saved module, which unties it.
    const bool tied = model_.design().tied_embeddings && !saved_.contains(model_.embedding_module()) &&
                      !saved_.contains(model_.head_module());
    const size_t head = model_.parts().size() - 1;
    result_.parts.resize(head + 1);
    result_.units.push_back({tied ? "the tied embedding and head" : "the embedding"});
    add_part(0);
    if (tied) add_part(head, result_.parts.front().tensors.front());
    for (size_t part = 1; part < head + (tied ? 0 : 1); ++part) {
      result_.units.push_back({part == head ? "the head" : model_.parts()[part].name});
      add_part(part);
    }
    result_.head_unit = result_.parts.back().unit;
    if (!unfrozen_.empty() && result_.count(true) == 0)
      throw InputError(
          "{}: unfrozen_parameters matches none of the model's tensors, so nothing would be trained. Give "
          "the start of a name such as {}.",
          text_of(config_.file), model_.parts()[1].tensors.back().name);
    return std::move(result_);
  }

 private:
  int unit() const { return static_cast<int>(result_.units.size()) - 1; }

  TensorId add(Tensor tensor, Format format, bool trainable) {
    std::vector<int>& segments = result_.units.back().segments;
    auto found = std::ranges::find_if(segments, [&](int index) {
      const Segment& segment = result_.segments[index];
      return segment.trainable == trainable && segment.format.quantization == format.quantization &&
             segment.format.type == format.type;
    });
    if (found == segments.end()) {
      found = segments.insert(found, result_.segment_count());
      result_.segments.push_back({unit(), format, trainable});
    }
    if (trainable && !tensor.suits_adafactor() && config_.optimizer.kind == OptimizerConfig::Kind::adafactor)
      throw InputError(
          "{}: optimizer: adafactor can't train {}, which isn't a plain matrix. Use adamw_8bit, which also needs "
          "little memory.",
          text_of(config_.file), tensor.whole.name);
    note_expansion(tensor);
    Segment& segment = result_.segments[*found];
    tensor.offset = segment.elements;
    segment.elements += round_up(tensor.elements(), format.block_elements());
    segment.tensors.push_back(std::move(tensor));
    return {*found, static_cast<int>(segment.tensors.size()) - 1};
  }

  void note_expansion(const Tensor& tensor) {
    if (!tensor.is_multiplied) return;
    const int64_t each = tensor.elements() / tensor.shape[0];
    const int64_t rows = tensor.shape.size() == 3 ? experts_expanded_at_once(tensor.shape[0], each) : tensor.shape[0];
    result_.largest_expanded = std::max(result_.largest_expanded, rows * each);
  }

  bool is_trained(const std::string& name) {
    bool is_matched = false;
    for (const auto& [pattern, regex] : unfrozen_) {
      if (!regex.matches_start(name)) continue;
      is_matched = true;
      std::erase(result_.idle_patterns, pattern);
    }
    return !config_.lora && (is_matched || unfrozen_.empty());
  }

  // The learning rates are those of Axolotl's groups, and of PEFT's for LoRA+.
  TensorId add_trained(const DeclaredTensor& it, Tensor tensor) {
    const OptimizerConfig& optimizer = config_.optimizer;
    const bool is_saved_weight = tensor.role == Tensor::Role::saved_module && it.name.ends_with(".weight");
    const bool is_embedding =
        it.kind == Kind::table || is_saved_weight || it.name.find("embed_tokens") != std::string::npos;
    if (is_embedding && (optimizer.embedding_lr || optimizer.embedding_lr_scale)) {
      tensor.rate_factor = optimizer.embedding_lr ? *optimizer.embedding_lr / optimizer.learning_rate.value_or(1)
                                                  : *optimizer.embedding_lr_scale;
      tensor.decays = false;
    } else if (tensor.role == Tensor::Role::lora_b || tensor.shape.size() == 1) {
      tensor.rate_factor = optimizer.loraplus_lr_ratio.value_or(1);
    }
    return add(std::move(tensor), trainable_, true);
  }

  bool has_token_rows(const DeclaredTensor& it) const { return it.shape.size() == 2 && tokens_.contains(it.module()); }

  TensorId add_token_rows(const DeclaredTensor& it) {
    const std::vector<int64_t>& ids = tokens_.at(it.module());
    Tensor rows = part_of(it, token_rows_tensor(it.module()), {std::ssize(ids), it.shape[1]}, Tensor::Role::token_rows);
    rows.origin = it.name;
    rows.ids = ids;
    return add_trained(it, std::move(rows));
  }

  TensorId add_magnitudes(const DeclaredTensor& it) {
    Tensor magnitudes = part_of(it, magnitudes_tensor(it.module()), {it.outputs()}, Tensor::Role::magnitudes);
    magnitudes.origin = it.name;
    magnitudes.is_multiplied = false;
    return add_trained(it, std::move(magnitudes));
  }

  TensorId add_base(const DeclaredTensor& it) {
    if (saved_.contains(it.module()))
      return add_trained(it, part_of(it, saved_tensor(it.name), it.shape, Tensor::Role::saved_module));
    Tensor tensor = part_of(it, it.name, it.shape, Tensor::Role::base);
    if (it.kind != Kind::constant && is_trained(it.name)) return add_trained(it, std::move(tensor));
    if (has_token_rows(it)) return add(std::move(tensor), trainable_, false);  // as those are written into it
    // The files' type doesn't speak for these vectors, of which a hybrid keeps some in fp32.
    if (it.shape.size() == 1 && has_exact_vectors_) return add(std::move(tensor), trainable_, false);
    const bool is_quantised = it.kind == Kind::projection || it.kind == Kind::experts;
    return add(std::move(tensor), {is_quantised ? config_.quantization : Quantization::none, frozen_type_}, false);
  }

  int64_t rank_of(const DeclaredTensor& it) const {
    if (it.kind == Kind::projection) return adapted_.contains(it.module()) ? adapted_.at(it.module()).rank : 0;
    return adapted_parameters_.contains(it.name) ? adapted_parameters_.at(it.name) : 0;
  }

  TensorId add_adapter(const DeclaredTensor& it, bool is_a) {
    Shape shape = is_a ? Shape{rank_of(it), it.inputs()} : Shape{it.outputs(), rank_of(it)};
    if (it.kind == Kind::experts) shape.insert(shape.begin(), it.shape[0]);
    return add_trained(it, part_of(it, lora_tensor(own_module_of(it.name), is_a ? 'A' : 'B'), shape,
                                   is_a ? Tensor::Role::lora_a : Tensor::Role::lora_b));
  }

  void finish_adapter(const DeclaredTensor& it, PlacedTensor& placed) {
    if (rank_of(it) == 0) return;
    const LoraConfig& lora = *config_.lora;
    const AdapterShape shape =
        it.kind == Kind::projection ? adapted_.at(it.module()) : AdapterShape{lora.rank, lora.alpha};
    placed.lora_scale = static_cast<float>(shape.scale(lora.rank_stabilized));
    if (lora.has_magnitudes) placed.magnitudes = add_magnitudes(it);
  }

  // Adds one group's tensors to the last unit. The vectors come first, and all the A matrices before the B matrices, so
  // that the matrices of one product lie end to end. A tied head is given its matrix.
  void add_group(const Declared& declared, int group, PlacedPart& part, const PlacedTensor& given_matrix) {
    const auto for_tensors = [&](const auto& work) {
      for (size_t index = 0; index < declared.tensors.size(); ++index)
        if (declared.tensors[index].group.number == group) work(declared.tensors[index], part.tensors[index]);
    };
    for (const size_t dimensions : {1U, 2U, 3U})
      for_tensors([&](const DeclaredTensor& it, PlacedTensor& placed) {
        if (it.shape.size() != dimensions) return;
        if (dimensions == 2 && given_matrix.base) {
          placed = given_matrix;
          return;
        }
        placed.base = add_base(it);
        if (has_token_rows(it)) placed.token_rows = add_token_rows(it);
      });
    for (const bool is_a : {true, false})
      for_tensors([&](const DeclaredTensor& it, PlacedTensor& placed) {
        if (rank_of(it) > 0) (is_a ? placed.lora_a : placed.lora_b) = add_adapter(it, is_a);
      });
    for_tensors([&](const DeclaredTensor& it, PlacedTensor& placed) { finish_adapter(it, placed); });
  }

  // Adds a part to the last unit, and each of its groups of experts to a new one.
  void add_part(size_t number, const PlacedTensor& given_matrix = {}) {
    const Declared& declared = model_.parts()[number];
    PlacedPart& part = result_.parts[number];
    part.unit = unit();
    part.groups = declared.groups;
    part.tensors.resize(declared.tensors.size());
    for (int group = -1; group < declared.groups; ++group) {
      if (group >= 0)
        result_.units.push_back({fmt::format("group {} of the experts behind {}", group, declared.name), {}, true});
      add_group(declared, group, part, given_matrix);
    }
    part.adapters.has_dropout = config_.dropout() > 0;
    part.adapters.has_magnitudes = config_.lora && config_.lora->has_magnitudes;
    for (const DeclaredProduct& product : declared.products) {
      int64_t& ranks = part.adapters.ranks.emplace_back();
      for (const TensorHandle weight : product.weights) ranks += rank_of(declared.tensors[weight.index]);
    }
  }

  const Architecture& model_;
  const Config& config_;
  std::map<std::string, AdapterShape> adapted_;
  std::map<std::string, int64_t> adapted_parameters_;
  std::set<std::string> saved_;
  TrainedTokens tokens_;
  Format trainable_;
  NumberType frozen_type_;
  bool has_exact_vectors_ = model_.uses_mixing_kernels();
  std::vector<std::pair<std::string, Regex>> unfrozen_;
  Parameters result_;
};

}  // namespace

int64_t Format::block_elements() const {
  if (quantization == Quantization::nf4) return Nf4Block::elements;
  return quantization == Quantization::int8 ? Int8Block::elements : moment_block_elements;
}

int64_t Format::bytes_of(int64_t elements) const {
  if (quantization == Quantization::none) return elements * size_of(type);
  const int64_t block_bytes = quantization == Quantization::nf4 ? sizeof(Nf4Block) : sizeof(Int8Block);
  return divide_up(elements, block_elements()) * block_bytes;
}

int64_t Parameters::count(bool trainable) const {
  int64_t total = 0;
  for (const Segment& segment : segments)
    for (const Tensor& tensor : segment.tensors) total += segment.trainable == trainable ? tensor.elements() : 0;
  return total;
}

Parameters lay_out_parameters(const Architecture& model, const Config& config, NumberType trainable,
                              NumberType frozen) {
  return Builder(model, config, trainable, frozen).build();
}

}  // namespace ballast
