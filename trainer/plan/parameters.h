#pragma once

#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/weights/safetensors.h"
#include "trainer/model/architecture.h"

// How a model's weights are laid out in memory. The model is a list of units, such as its blocks, whose weights the
// ranks gather one unit at a time. A unit's tensors lie in a few flat arrays, its segments, and each rank owns one
// range of each segment.
namespace ballast {

// How a segment's weights are stored and sent. A format has blocks of block_elements() weights. Every tensor, and every
// rank's range, starts at the edge of a block.
struct Format {
  Quantization quantization = Quantization::none;
  NumberType type = NumberType::fp32;  // of weights that aren't quantised

  int64_t block_elements() const;
  int64_t bytes_of(int64_t elements) const;  // rounded up to whole blocks, if quantised
  bool is(NumberType plain) const { return quantization == Quantization::none && type == plain; }
};

// Describes a tensor of weights, and holds none of its values.
struct Tensor {
  // `base` is a tensor of the model itself, and the others belong to an adapter: the trained copy of one of its
  // modules_to_save, LoRA's two matrices, DoRA's magnitudes, and the trained rows of chosen tokens.
  enum class Role { base, saved_module, lora_a, lora_b, magnitudes, token_rows };

  // When a block's experts are split into groups, each group has a Tensor for its slice of the experts' tensor, and
  // `whole` describes the unsliced tensor. For any other Tensor, `whole` describes that Tensor itself.
  struct Whole {
    std::string name;  // in the model's files, or in the adapter's files if the tensor is the adapter's
    Shape shape;
    int64_t first = 0;  // the element at which the slice starts
  };

  std::string name;  // in a checkpoint
  Shape shape;
  Role role = Role::base;
  Whole whole;
  bool is_multiplied = false;  // it is an operand of a matrix product, unlike a table that is looked up
  bool decays = true;          // weight decay applies; transformers spares biases and norms
  double rate_factor = 1;      // multiplies the learning rate
  // For the roles `magnitudes` and `token_rows`: the name of the base model's tensor from which the first values come.
  // For `token_rows`, `ids` says which rows of that tensor are trained.
  std::string origin;
  std::vector<int64_t> ids;
  int64_t offset = 0;  // in its segment, in elements

  int64_t elements() const { return element_count(shape); }
  int64_t columns() const { return shape.back(); }
  int64_t rows() const { return elements() / columns(); }
  bool suits_adafactor() const { return shape.size() <= 2; }
  bool is_adapter() const { return role == Role::lora_a || role == Role::lora_b; }
};

// The tensors of one unit that have the same format and are all trained or all frozen, laid end to end.
struct Segment {
  int unit = 0;  // an index into Parameters::units
  Format format;
  bool trainable = false;
  std::vector<Tensor> tensors;
  int64_t elements = 0;  // with the padding after each tensor
};

// The weights that the ranks gather at once: the embedding, a block, a group of a block's experts, or the head.
struct Unit {
  std::string name;
  std::vector<int> segments;  // indices into Parameters::segments
  bool is_group = false;      // the unit is a group of experts
};

// A tensor's segment, and its index among that segment's tensors. The default value stands for no tensor.
struct TensorId {
  int segment = -1;
  int index = 0;

  explicit operator bool() const { return segment >= 0; }
};

// Where a tensor that a layer declared lies, and where its adapter's tensors lie if it has any.
struct PlacedTensor {
  TensorId base, lora_a, lora_b, magnitudes, token_rows;
  float lora_scale = 0;
};

// Where the tensors of one part of the model lie. A part is the embedding, a block or the head.
struct PlacedPart {
  int unit = 0;
  int groups = 0;                     // how many groups of experts it has; their units follow `unit`
  std::vector<PlacedTensor> tensors;  // in the order of their declaration
  AdapterUse adapters;
};

// Every tensor of the model and its adapters, and where it lies. It is the same on all ranks.
struct Parameters {
  static constexpr int embedding_unit = 0;

  std::vector<Segment> segments;
  std::vector<Unit> units;
  int head_unit = 0;  // the same as embedding_unit, if the head is tied to the embedding

  std::vector<PlacedPart> parts;
  std::vector<std::string> idle_patterns;  // the patterns in unfrozen_parameters that match no tensor

  int64_t largest_expanded = 0;  // the most weights of a block that are converted to the compute type for one product

  const Tensor& operator[](TensorId id) const { return segments[id.segment].tensors[id.index]; }
  int segment_count() const { return static_cast<int>(segments.size()); }
  bool is_block(int unit) const { return unit != embedding_unit && unit != head_unit; }
  int64_t count(bool trainable) const;  // of the trained weights, or of the frozen ones
};

// `trainable` is the type in which trained weights are stored, and `frozen` the type for frozen weights that aren't
// quantised.
Parameters lay_out_parameters(const Architecture& model, const Config& config, NumberType trainable, NumberType frozen);

}  // namespace ballast
