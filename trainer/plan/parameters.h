#pragma once

#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/weights/safetensors.h"
#include "trainer/model/architecture.h"

namespace ballast {

// How a segment's weights are stored and sent. Tensors start, and ranges are cut, at the edges of its blocks.
struct Format {
  Quantization quantization = Quantization::none;
  NumberType type = NumberType::fp32;  // if it isn't quantised

  int64_t block_elements() const;
  int64_t bytes_of(int64_t elements) const;  // a whole number of blocks, if quantised
  bool is(NumberType plain) const { return quantization == Quantization::none && type == plain; }
};

struct Tensor {
  enum class Role { base, saved_module, lora_a, lora_b, magnitudes, token_rows };

  // The tensor that this is a group of experts' part of; or else itself.
  struct Whole {
    std::string name;  // in the model's files, or in the adapter's if it is a part of that
    Shape shape;
    int64_t first = 0;  // the element where the part starts
  };

  std::string name;  // in a checkpoint
  Shape shape;
  Role role = Role::base;
  Whole whole;
  bool is_multiplied = false;  // as a projection's matrix is, and not a table's
  bool decays = true;          // transformers spares biases and norms
  double rate_factor = 1;      // multiplies the learning rate
  // For magnitudes and token rows: the base model's tensor that they start from, and the rows' ids in that.
  std::string origin;
  std::vector<int64_t> ids;
  int64_t offset = 0;  // in its segment, in elements

  int64_t elements() const { return element_count(shape); }
  int64_t columns() const { return shape.back(); }
  int64_t rows() const { return elements() / columns(); }
  bool suits_adafactor() const { return shape.size() <= 2; }
  bool is_adapter() const { return role == Role::lora_a || role == Role::lora_b; }
};

// A unit's tensors of one format and trainability, end to end.
struct Segment {
  int unit = 0;
  Format format;
  bool trainable = false;
  std::vector<Tensor> tensors;
  int64_t elements = 0;  // with the padding after each tensor
};

// What is gathered at once: the embedding, a block, a group of its experts or the head.
struct Unit {
  std::string name;
  std::vector<int> segments;
  bool is_group = false;
};

struct TensorId {
  int segment = -1;
  int index = 0;

  explicit operator bool() const { return segment >= 0; }
};

// Where one of a layer's declared tensors lies, and its adapter if it has one.
struct PlacedTensor {
  TensorId base, lora_a, lora_b, magnitudes, token_rows;
  float lora_scale = 0;
};

// One of the model's parts: the embedding, a block or the head.
struct PlacedPart {
  int unit = 0;
  int groups = 0;                     // whose units follow its own
  std::vector<PlacedTensor> tensors;  // in the order of their declaration
  AdapterUse adapters;
};

// Every tensor of the model and its adapters, and where it lies. It is the same on all ranks.
struct Parameters {
  static constexpr int embedding_unit = 0;

  std::vector<Segment> segments;
  std::vector<Unit> units;
  int head_unit = 0;  // the embedding's own, if they are tied

  std::vector<PlacedPart> parts;
  std::vector<std::string> idle_patterns;  // those of unfrozen_parameters that match no tensor

  int64_t largest_expanded = 0;  // the most elements of a block that are converted for one product

  const Tensor& operator[](TensorId id) const { return segments[id.segment].tensors[id.index]; }
  int segment_count() const { return static_cast<int>(segments.size()); }
  bool is_block(int unit) const { return unit != embedding_unit && unit != head_unit; }
  int64_t count(bool trainable) const;
};

Parameters lay_out_parameters(const Architecture& model, const Config& config, NumberType trainable, NumberType frozen);

}  // namespace ballast
