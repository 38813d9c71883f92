#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/weights/number_type.h"
#include "trainer/families/family.h"

namespace ballast {

// A model without its weights: its layers, and the tensors, buffers and settings that the layers have declared.
class Architecture {
 public:
  Architecture(Design design, int64_t sequence_len);

  const Design& design() const { return design_; }
  // The number of blocks. One of config.json's layers is usually one block, but two if its experts are gathered in
  // groups.
  int64_t layers() const { return std::ssize(design_.blocks); }
  int64_t hidden_size() const { return design_.hidden_size; }
  int64_t vocab_size() const { return vocab_size_; }  // with the rows that the job adds
  int64_t stored_vocab_size() const { return design_.vocab_size; }
  std::string embedding_module() const { return design_.body + "." + design_.embedding.module; }
  const std::string& head_module() const { return design_.head.module; }
  std::string blocks_module() const { return design_.body + "." + design_.blocks_module; }

  const Embedding& embedding() const { return embedding_; }
  const Head& head() const { return *head_; }
  // What each part of the model has declared: first the embedding, then each block, and last the head.
  const std::vector<Declared>& parts() const { return parts_; }
  const std::vector<Rotary>& rotaries() const { return rotaries_; }
  const std::vector<CarriedBuffer>& carried() const { return carried_; }
  int64_t mixtures() const;  // how many blocks have experts
  int64_t experts() const;   // in each such block
  // Whether a layer needs the further kernels for experts, gates and the like, which a run then checks as it starts.
  bool uses_mixing_kernels() const;
  // Names a kind of layer in the model that prevents ranks from sharing a row (context parallelism). It is empty if the
  // model has none.
  std::string_view needs_whole_rows() const;
  // Whether a tensor in the model's files lies outside the model that is trained, and so is only copied into a result.
  bool passes_through(const std::string& name) const;
  // The names of the modules that have a tensor of this kind, each once, in the order of the parts.
  std::vector<std::string> modules(DeclaredTensor::Kind kind) const;
  // The other name that the model's files may use for a tensor. Returns `name` itself if there is no other.
  std::string other_name(const std::string& name) const;

  void grow_vocabulary(int64_t size);
  // Renames the head to lm_head, in a family whose head has that as its other name. PEFT finds the head only by the
  // name that the installed release of transformers gives it, so an adapter keeps the name that the user chose.
  void use_other_head_name();

  std::map<int32_t, std::string> new_tokens;  // by id, the tokens that the model has never been trained on
  NumberType weight_type = NumberType::fp32;  // from config.json, until the weight files have been opened
  // The next two are known only once the model's weight files have been opened.
  int64_t other_models_bytes = 0;  // of the tensors that pass through
  int64_t file_layout = 0;         // an index into Design::file_layouts

 private:
  void declare_ends();

  Design design_;
  int64_t sequence_len_;
  int64_t vocab_size_;
  Embedding embedding_;
  std::optional<Head> head_;
  std::vector<Declared> parts_;
  std::vector<Rotary> rotaries_;
  std::vector<CarriedBuffer> carried_;
};

// Whether the two would compute the same from the same weights. The vocabulary's size and the number type aren't
// compared, as the weights decide those.
bool computes_alike(Architecture one, Architecture other);

// The config.json in a model's folder, with `overrides` applied. `overrides` is a job's `model_config`, which is empty
// or the text of a JSON object.
Json overridden_config(const fs::path& model_folder, const std::string& overrides);
ModelConfig read_model_config(const fs::path& model_folder, int64_t sequence_len, const std::string& overrides);

// These two throw an InputError that names any family or setting whose arithmetic isn't implemented.
Design read_design(const ModelConfig& config);
Architecture read_architecture(const fs::path& model_folder, int64_t sequence_len, const std::string& overrides = "");

}  // namespace ballast
