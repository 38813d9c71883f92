#pragma once

#include <map>
#include <string>
#include <vector>

#include "trainer/model/file_layouts.h"

namespace ballast {

// Whether a tensor is a table that older releases of transformers saved beside the weights, and that follows from the
// config: rotary frequencies, or a causal mask.
bool is_derived(std::string_view name);

// Reads the weights that a run starts from. Thread-safe.
//
// The embedding and the head grow to `vocab_size` rows. Each new row is the mean of the stored rows. So is each row in
// `reset_rows`, which are spare rows of the files that new tokens take over. The mean covers only the rows before the
// first of the `reset_rows`.
class BaseWeights {
 public:
  // `reset_rows` are in rising order.
  BaseWeights(WeightFiles files, const Architecture& model, int64_t vocab_size, std::vector<int32_t> reset_rows);

  const WeightFiles& files() const { return files_; }
  int64_t layout() const { return layout_; }  // an index into Design::file_layouts
  // The names of the tensors in the files, as they would be in the model's first layout, which is transformers' own in
  // memory. Every `stored` below is such a name.
  std::vector<std::string> names() const;
  bool contains(const std::string& stored) const { return parts_.contains(stored) || files_.contains(stored); }
  // What the files call one of the model's tensors.
  std::string stored_name(const std::string& name) const;

  NumberType type(const std::string& stored) const;
  Shape shape(const std::string& stored) const;
  // Fills `into` with the tensor's elements from `first` on, converted to fp32.
  void read(const std::string& stored, int64_t first, std::span<float> into) const;

 private:
  struct Parts {
    Shape shape;  // of all together
    std::vector<StoredPart> each;
  };

  Shape stored_shape(const std::string& stored) const;
  void read_stored(const std::string& stored, int64_t first, std::span<float> into) const;
  bool has_row_for_each_token(std::string_view stored) const;
  const std::vector<float>& mean_row(const std::string& stored) const;

  WeightFiles files_;
  int64_t layout_;
  std::map<std::string, Parts> parts_;              // for the tensors that the layout renames or splits
  std::map<std::string, std::string> other_names_;  // for the tensors that the files hold under another name
  std::vector<std::string> tables_;                 // the names that the embedding and the head may have
  int64_t vocab_size_;
  std::vector<int32_t> reset_rows_;
  mutable std::map<std::string, std::vector<float>> mean_rows_;
};

}  // namespace ballast
