#pragma once

#include "trainer/layers/pass.h"

namespace ballast {

struct EmbeddingSettings {
  std::string module = "embed_tokens";
  std::optional<int32_t> padding_id;  // looking this row up gives it no gradient, as in torch.nn.Embedding
  float scale = 1;
  bool rounds_scale = false;  // `scale` is first rounded to the type of the job's weights, as Gemma does
};

// Looks up each token's row in a table, and scales it. In training, the model's main embedding also adds NEFTune's
// noise if the config asks for that.
class Embedding {
 public:
  Embedding() = default;
  // `shape` is the vocabulary's size and the width. Only the main embedding, of Kind::table, gets noise.
  Embedding(Declarations declarations, EmbeddingSettings settings, std::vector<int64_t> shape,
            DeclaredTensor::Kind kind = DeclaredTensor::Kind::table);

  void forward(const Pass& pass, Matrix hidden) const;
  void backward(const Pass& pass, Matrix gradient) const;  // may overwrite `gradient`

 private:
  void add_noise(const Pass& pass, Matrix rows) const;
  void apply_scale(const Pass& pass, Matrix rows) const;

  EmbeddingSettings settings_;
  bool takes_noise_ = false;
  TensorHandle table_;
};

}  // namespace ballast
