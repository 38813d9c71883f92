#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/model/safetensors.h"

namespace ballast {

// Whether a tensor is a table that older releases of transformers saved beside the weights, and that follows from the
// config: rotary frequencies, or a causal mask.
bool is_derived(std::string_view name);

// A base model's weights as a run sees them. The embedding and the head grow to `vocab_size` rows, and each new row is
// the mean of the stored ones, which is where transformers starts them. Not thread-safe.
class BaseWeights {
 public:
  BaseWeights(WeightFiles files, int64_t vocab_size) : files_(std::move(files)), vocab_size_(vocab_size) {}

  const WeightFiles& files() const { return files_; }
  // What the files call a tensor. GPT-NeoX's head has two names.
  std::string stored_name(const std::string& name) const;

  Shape shape(const std::string& stored) const;
  void read(const std::string& stored, int64_t first, std::span<float> into) const;

 private:
  const std::vector<float>& mean_row(const std::string& stored) const;

  WeightFiles files_;
  int64_t vocab_size_;
  mutable std::map<std::string, std::vector<float>> mean_rows_;
};

}  // namespace ballast
