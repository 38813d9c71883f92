// A family is a model architecture, such as Llama. Each family is one function, which reads a ModelConfig and composes
// layers into a Design.
#pragma once

#include "trainer/families/json_settings.h"
#include "trainer/layers/block.h"
#include "trainer/layers/embedding.h"
#include "trainer/layers/head.h"

namespace ballast {

// A model's config.json. Any field that a family asks for counts as honoured, and trainer/model/config_fields.cpp
// accounts for the other fields.
struct ModelConfig : JsonSettings {
  // Returns a copy in which `defaults` fill in for missing fields. They are transformers' defaults for the family, as
  // the text of a JSON object.
  ModelConfig assuming(std::string_view defaults) const { return {with_defaults(defaults), sequence_len, is_strict}; }

  int64_t sequence_len;  // the job's, and not a field of config.json
  // Whether fields that contradict each other are refused. Runs under Rules::first_release ignore such contradictions,
  // and must still be able to resume.
  bool is_strict;
};

// One way in which a model's files may name and split its tensors.
struct FileLayout {
  // Pairs of a piece of a tensor's name, and what the files have in place of its first occurrence.
  std::vector<std::pair<std::string, std::string>> renamed;
  // If the files keep each expert's matrices apart: the module names of an expert's gate, up and down projections.
  std::vector<std::string> by_expert;
};

// A model as its family composes it. Module names are those of transformers.
struct Design {
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  bool tied_embeddings = false;

  std::string body = "model";  // the module that holds everything but the head
  EmbeddingSettings embedding;
  std::string blocks_module = "layers";
  std::vector<Block> blocks;
  std::string final_norm_module = "norm";
  NormStyle final_norm;
  HeadSettings head;

  // Pairs of a prefix of tensors' names, and another prefix that a model's files may have in its place.
  std::vector<std::pair<std::string, std::string>> other_names;
  // The prefixes of another model's tensors in the same files, such as a vision tower's. Those tensors aren't trained,
  // and pass into a run's result unchanged.
  std::vector<std::string> other_models;
  // The prefixes of tensors that transformers ignores. They too pass into a result unchanged.
  std::vector<std::string> unused;
  // The first layout is the one that transformers has in memory. Checkpoints record an index into this list, so add new
  // layouts at its end.
  std::vector<FileLayout> file_layouts{FileLayout()};
  // Whether PEFT accepts the last layout's per-expert module names as targets that mean the fused experts.
  bool has_older_targets = false;
  double balance_weight = 0;          // the weight of the routers' auxiliary loss
  bool has_fixed_vocabulary = false;  // a job can't add rows for new tokens
  bool overflows_fp16 = false;        // the family's activations are known to overflow fp16
};

}  // namespace ballast
