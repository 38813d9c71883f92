#pragma once

#include "trainer/layers/pass.h"

namespace ballast {

// How many of a tensor's experts are converted at once to the type that the rank computes in, if the tensor is stored
// in another format. `elements_each` is the size of one expert's matrix.
int64_t experts_expanded_at_once(int64_t experts, int64_t elements_each);

// What the two projections of a mixture of experts have in common. Large experts are split into groups, whose weights
// are gathered from the ranks, and used, one group at a time.
struct ExpertShape {
  int64_t experts;
  std::vector<ExpertGroup> groups;  // a single group, numbered -1, if the experts aren't split
  int64_t chosen;                   // how many experts each token chooses
  int64_t rows_each;                // the most experts that a token can choose within one group
  bool is_transposed;               // an expert's matrix is stored as inputs by outputs
  bool has_bias;
};

// Describes a matrix that has a row for each choice of an expert by a token, within one group, sorted by expert.
struct SortedRows {
  Indices edges;  // where each expert's rows start, and then where the last expert's end
  // How many rows the matrix has room for. The last edge, which only the device knows, says how many are used.
  int64_t count;
};

// A linear projection for each expert, with its adapter and its bias. All the experts' matrices lie in one tensor, as
// in transformers.
class ExpertLinear {
 public:
  ExpertLinear() = default;
  ExpertLinear(Declarations declarations, const ExpertShape& shape, const std::string& name, int64_t inputs,
               int64_t outputs);

  // `bias_factors` has one column. Each row's bias is multiplied by that row's factor.
  void forward(const Pass& pass, SortedRows rows, ConstMatrix x, ConstMatrix bias_factors, Matrix y) const;

  // The next four functions make up the backward pass. Call start_backward first, and run no other layer until the last
  // of them has been called.
  void start_backward(const Pass& pass, SortedRows rows, ConstMatrix dy) const;
  void find_input_gradient(const Pass& pass, SortedRows rows, ConstMatrix dy, Matrix dx) const;
  void add_bias_factors_gradient(const Pass& pass, SortedRows rows, ConstMatrix dy, Matrix d_bias_factors) const;
  void add_weights_gradients(const Pass& pass, SortedRows rows, ConstMatrix x, ConstMatrix bias_factors,
                             ConstMatrix dy) const;
  bool is_trained(const Pass& pass) const;  // if not, add_weights_gradients has nothing to do

 private:
  Weights& weights(const Pass& pass) const { return pass.weights(weights_[pass.turn().group]); }
  Weight bias(const Pass& pass) const {
    return biases_.empty() ? Weight() : pass.weights(biases_[pass.turn().group]).base;
  }

  std::vector<TensorHandle> weights_, biases_;  // for each group
  bool is_transposed_ = false;
  BufferHandle low_rank_, d_low_rank_;
};

}  // namespace ballast
