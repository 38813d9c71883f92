// Gemma 4's second embedding, which gives each layer an input of its own for each token.
#pragma once

#include "trainer/layers/embedding.h"
#include "trainer/layers/linear.h"
#include "trainer/layers/norm.h"

namespace ballast {

struct LayerInputSettings {
  int64_t layers;
  int64_t size;  // of one layer's input
  int64_t vocab_size;
  std::optional<int32_t> padding_id;
  NormStyle norm;
};

// Makes all the layers' inputs from the tokens and their embeddings, and keeps them in a buffer that later blocks read.
// It never writes `y`, so it must be a block's branch itself, and not lie inside another layer.
class LayerInputs final : public Layer {
 public:
  explicit LayerInputs(const LayerInputSettings& settings)
      : settings_(settings), norm_("per_layer_projection_norm", settings.norm, settings.size) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  void project(const Pass& pass, ConstMatrix x) const;

  LayerInputSettings settings_;
  Embedding embedding_;
  Linear projection_;
  Norm norm_;
  float scale_ = 1;
  BufferHandle projected_;
  CarriedHandle inputs_;
};

// A gated MLP in which the gate multiplies one layer's input, as LayerInputs made it. The backward pass replaces that
// input by its gradient, which LayerInputs then reads.
class LayerInputMlp final : public Layer {
 public:
  LayerInputMlp(const LayerInputSettings& settings, int64_t layer) : settings_(settings), layer_(layer) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  Matrix own_input(const Pass& pass) const {
    return pass[inputs_].column_range(layer_ * settings_.size, settings_.size);
  }

  LayerInputSettings settings_;
  int64_t layer_;
  Linear input_, output_;
  BufferHandle gate_, activated_;
  CarriedHandle inputs_;
};

}  // namespace ballast
