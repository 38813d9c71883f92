#pragma once

#include <map>

#include "checkpoint/whole_tensors.h"

// Finds a LoRA adapter's tensors in a checkpoint, so that they can be written as PEFT's files or merged into the base
// model.
namespace ballast::checkpoint {

// The two matrices of one adapted weight: A is [rank, inputs], and B is [outputs, rank]. For experts, both have the
// experts as a first dimension.
struct LoraPair {
  bool is_of_experts() const { return a.shape.size() == 3; }
  int64_t rank() const { return b.shape.back(); }
  Shape weight_shape() const;

  WholeTensor a, b;
  WholeTensor magnitudes;  // it has no parts without DoRA
  float scale = 0;
  bool is_transposed = false;  // the base model's weight is [inputs, outputs] for each expert
};

// Some rows of the embedding or the head, which were trained in place of the base model's.
struct TokenRows {
  // Writes the trained rows over `table`, which is a piece of the whole table that starts at element `first`.
  void write_over(Reader& reader, int64_t first, std::span<float> table) const;

  WholeTensor rows;
  std::vector<int64_t> ids;
};

// A checkpoint's adapter, by the names of the base model's weights.
struct AdapterTensors {
  // Refuses a stray or misshapen tensor, which PEFT would load as nothing, without a word.
  explicit AdapterTensors(const Reader& reader);

  std::map<std::string, LoraPair> pairs;
  std::map<std::string, WholeTensor> whole;  // those of lora_modules_to_save
  std::map<std::string, TokenRows> token_rows;
};

// The checkpoint's tensors, with the names and shapes that they have in PEFT's files. They read from `reader`.
std::vector<TensorSource> peft_tensors(Reader& reader, const AdapterTensors& adapter, NumberType type,
                                       Rounding rounding);

// Computes pieces of the base model's weights with the adapter merged in. It holds one pair of matrices in memory, and
// never their whole product.
class Merger {
 public:
  using BaseReader = std::function<void(int64_t first, std::span<float> into)>;

  explicit Merger(Reader& reader) : reader_(reader) {}

  void read(const LoraPair& pair, const BaseReader& base, int64_t first, std::span<float> into);

 private:
  void add_product(const LoraPair& pair, int64_t first, std::span<float> weights) const;
  void find_row_factors(const LoraPair& pair, const BaseReader& base);
  std::vector<float> load(const WholeTensor& tensor, bool transposed);

  Reader& reader_;
  const LoraPair* loaded_ = nullptr;
  std::vector<float> left_, right_;  // the factors of the weight's change, as it is stored
  std::vector<float> row_factors_;   // DoRA's
};

}  // namespace ballast::checkpoint
