// What a layer says about itself, once: its tensors, products, buffers and settings. The plan, the FLOP count, LoRA's
// targets, consolidation and a run's identity are all derived from these lists.
#pragma once

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "trainer/layers/rotary.h"

namespace ballast {

// A place in one of the lists below. A layer keeps it, and gives it to its Pass to get the thing itself.
template <typename Thing>
struct Handle {
  int index = -1;

  explicit operator bool() const { return index >= 0; }
};

// Some of a mixture's experts. Where they are very large, each group is gathered as a unit of its own.
struct ExpertGroup {
  int number = -1;  // -1 for what is gathered with the rest of its block
  int64_t first = 0;
  int64_t count = 0;
};

struct DeclaredTensor {
  enum class Kind {
    projection,  // which may be adapted and quantised
    projection_bias,
    table,  // with a row for each token of the vocabulary
    norm,
    router,       // which may be adapted, as one of PEFT's target_parameters
    experts,      // a matrix for each, which may be adapted in that way too, and quantised
    expert_bias,  // a row for each
    parameter,    // any other
    constant,     // which is never trained
  };

  std::string module() const { return name.substr(0, name.rfind('.')); }
  // Of a projection or of one expert's matrix.
  int64_t inputs() const { return shape[shape.size() - (is_transposed ? 2 : 1)]; }
  int64_t outputs() const { return shape[shape.size() - (is_transposed ? 1 : 2)]; }

  std::string name;  // as transformers' named_parameters() gives it
  std::vector<int64_t> shape;
  Kind kind;
  ExpertGroup group;  // if it has a number, only these experts' part of the tensor is meant
  bool is_transposed = false;
};
using TensorHandle = Handle<DeclaredTensor>;

// The weight matrices that multiply one input.
struct DeclaredProduct {
  std::vector<TensorHandle> weights;
  bool is_tiled;
  double share = 1;  // of the tokens that each weight meets, on average
};

// How many rows a layer sees at once: all of a micro-batch's tokens, a tile of them, or one of the head's chunks.
enum class Height { tokens, tile, chunk };

// A matrix with a row for each token that its layer sees at once, unless it fixes its own `rows`.
struct BufferShape {
  enum class Need {
    always,
    for_each_adapter,  // of `product`, with as many columns as the adapters' rank, times any `columns`
    for_dropout,       // if `product` has an adapter with dropout
    in_half_precision,
    // The next three are for a product whose adapters have DoRA's magnitudes.
    for_dora,
    for_dora_ranks,   // with as many columns as the adapters' rank
    for_dora_square,  // with as many rows too
  };

  int64_t columns = 0;
  bool is_fp32 = false;  // otherwise it has the type that the rank computes in
  int64_t rows = 0;
  Need need = Need::always;
  Handle<DeclaredProduct> product;
};

struct DeclaredBuffer : BufferShape {
  Height height;
  bool is_saved;
  bool is_cached;
  int scope;
};
using BufferHandle = Handle<DeclaredBuffer>;

// A row for each token that passes from one block to another, beside the hidden states. It lasts for a whole step.
struct CarriedBuffer {
  std::string name;
  int64_t columns;
};
using CarriedHandle = Handle<CarriedBuffer>;

struct DeclaredAttention {
  int64_t heads;
  int64_t key_heads;
  int64_t head_size;
  std::optional<int64_t> window;   // a token attends to this many, itself included
  bool uses_kernel;                // Kernels::attention, whose scratch memory the plan must reserve
  std::array<int64_t, 3> strides;  // of the rows of the queries, the keys and the values
};

// The declarations of one part of a model: the embedding, a block or the head.
struct Declared {
  std::string name;  // for messages
  std::vector<DeclaredTensor> tensors;
  std::vector<DeclaredProduct> products;
  std::vector<DeclaredBuffer> buffers;
  std::vector<int> outer_scopes{-1};  // for each scope, the one that it lies in
  std::vector<DeclaredAttention> attentions;
  std::vector<std::pair<std::string, std::string>> settings;
  bool needs_last_output = false;  // so that recomputation can't skip the last product
  bool uses_mixing_kernels = false;
  std::string_view needs_whole_rows;  // names a kind of layer whose tokens ranks can't share
  int64_t experts = 0;
  int groups = 0;  // of those, if they are gathered apart. The block then runs once for each.
};

// One layer's view of a Declared. Each layer gets a scope of its own, so that the plan knows which scratch buffers are
// in use together: those of a layer and of the layers around it, and never those of its neighbours.
class Declarations {
 public:
  // What is the same for all of a model's parts. Layers with equal positions share one of the `rotaries`.
  struct Model {
    int64_t hidden_size;
    int64_t sequence_len;
    std::vector<Rotary>& rotaries;
    std::vector<CarriedBuffer>& carried;
  };

  // `prefix` comes before the names of the tensors.
  Declarations(Declared& declared, Model model, std::string prefix)
      : declared_(declared), model_(model), prefix_(std::move(prefix)) {}

  // For a layer within this one.
  Declarations inner() const { return inner(height_); }
  Declarations inner(Height height) const;

  int64_t hidden_size() const { return model_.hidden_size; }
  int64_t sequence_len() const { return model_.sequence_len; }

  // Two layers that give the same name share the tensor.
  TensorHandle tensor(const std::string& name, std::vector<int64_t> shape, DeclaredTensor::Kind kind);
  TensorHandle tensor(DeclaredTensor tensor);
  Handle<DeclaredProduct> product(std::vector<TensorHandle> weights, double share = 1);
  // A saved buffer holds its numbers from the forward pass to the backward one, unless the block is recomputed.
  BufferHandle saved(BufferShape shape) { return buffer(shape, true); }
  // A scratch buffer holds its numbers during one call of its layer.
  BufferHandle scratch(BufferShape shape) { return buffer(shape, false); }
  // A cached buffer has `shape.rows` rows for each sample that is being generated, and holds them from one token to the
  // next. It takes no memory in training.
  BufferHandle cached(BufferShape shape);
  // Layers of any blocks that give the same name share the carried buffer.
  CarriedHandle carried(const std::string& name, int64_t columns);
  void needs_output() { declared_.needs_last_output = true; }            // of a layer within, for its own backward pass
  void needs_mixing_kernels() { declared_.uses_mixing_kernels = true; }  // which a run then checks as it starts
  void needs_whole_rows(std::string_view kind) { declared_.needs_whole_rows = kind; }  // a literal, for messages
  void attention(DeclaredAttention shape);
  void mixture(int64_t experts, int groups);
  int groups() const { return declared_.groups; }
  Handle<Rotary> rotary(const Rotary& rotary);

  // Anything else that changes the arithmetic. A run doesn't resume on a model whose settings have changed.
  void setting(std::string name, const auto& value) {
    declared_.settings.emplace_back(std::move(name), fmt::format("{}", value));
  }

 private:
  BufferHandle buffer(BufferShape shape, bool is_saved);

  Declared& declared_;
  Model model_;
  std::string prefix_;
  Height height_ = Height::tokens;
  int scope_ = 0;
};

}  // namespace ballast
