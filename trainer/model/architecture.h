#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/weights/number_type.h"
#include "trainer/families/family.h"

namespace ballast {

// A model's layers, and all that they have declared.
class Architecture {
 public:
  Architecture(Design design, int64_t sequence_len);

  const Design& design() const { return design_; }
  // A layer of the config is usually one block, and two where its experts are gathered in groups.
  int64_t layers() const { return std::ssize(design_.blocks); }
  int64_t hidden_size() const { return design_.hidden_size; }
  int64_t vocab_size() const { return vocab_size_; }  // with the rows that the job adds
  int64_t stored_vocab_size() const { return design_.vocab_size; }
  std::string embedding_module() const { return design_.body + "." + design_.embedding.module; }
  const std::string& head_module() const { return design_.head.module; }
  std::string blocks_module() const { return design_.body + "." + design_.blocks_module; }

  const Embedding& embedding() const { return embedding_; }
  const Head& head() const { return *head_; }
  // The embedding's, each block's, and the head's.
  const std::vector<Declared>& parts() const { return parts_; }
  const std::vector<Rotary>& rotaries() const { return rotaries_; }
  const std::vector<CarriedBuffer>& carried() const { return carried_; }
  int64_t mixtures() const;  // the blocks that have experts
  int64_t experts() const;   // in each of those
  bool uses_mixing_kernels() const;
  // A kind of layer whose tokens ranks can't share. It is empty if the model has none.
  std::string_view needs_whole_rows() const;
  // Whether a tensor in the model's files is no part of what is trained, and so only passes into a result.
  bool passes_through(const std::string& name) const;
  // The names of the modules that have a tensor of this kind, each once, in the order of the parts.
  std::vector<std::string> modules(DeclaredTensor::Kind kind) const;
  // What the model's files may call a tensor in place of this name. It is the same name if there is no other.
  std::string other_name(const std::string& name) const;

  void grow_vocabulary(int64_t size);
  // To lm_head, in a family whose head has that as its other name. PEFT finds the head only by the name that the
  // release of transformers at hand gives it, so an adapter keeps the user's.
  void use_other_head_name();

  std::map<int32_t, std::string> new_tokens;  // that the model has never been trained on
  NumberType weight_type = NumberType::fp32;
  // These are known once its files have been opened.
  int64_t other_models_bytes = 0;
  int64_t file_layout = 0;  // among the design's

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

// Whether the two would compute the same from the same weights. Those decide the vocabulary's size and the number type.
bool computes_alike(Architecture one, Architecture other);

// The config.json in a model's folder, with a job's `model_config`, which is empty or the text of an object.
Json overridden_config(const fs::path& model_folder, const std::string& overrides);
ModelConfig read_model_config(const fs::path& model_folder, int64_t sequence_len, const std::string& overrides);

// Both refuse, by name, a family or a setting whose arithmetic isn't implemented.
Design read_design(const ModelConfig& config);
Architecture read_architecture(const fs::path& model_folder, int64_t sequence_len, const std::string& overrides = "");

}  // namespace ballast
