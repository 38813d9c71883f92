#pragma once

#include "trainer/layers/layer.h"

namespace ballast {

struct BlockSettings {
  // Which of the model's layers, as transformers numbers them, the block's tensors are named after. A block usually has
  // its `own_layer`. It may instead continue the `same_layer` as the block before it, or lie in the model's `body`,
  // outside any layer.
  enum class Place { own_layer, same_layer, body };

  Place place = Place::own_layer;
  std::string factor;  // the name of a constant tensor that multiplies the block's output; empty for none
};

// A residual block: a list of branches, each a layer that adds its output to the hidden states, one after another. A
// training step works block by block. It gathers a block's weights from the ranks, saves the block's input, and may
// recompute the block in the backward pass.
//
// A mixture whose experts are gathered in groups must be its block's only branch. Within the branch, only a
// multiplication by a factor may follow the experts, and the block can't have a BlockSettings::factor. The branch's
// output is then a sum over the groups, and so are its gradients. The step runs such a block once for each group: from
// the first group to the last in the forward pass, and in reverse in the backward pass.
class Block {
 public:
  Block(std::initializer_list<AnyLayer> branches) : branches_(branches) {}
  Block(std::vector<AnyLayer> branches, BlockSettings settings)
      : branches_(std::move(branches)), settings_(std::move(settings)) {}

  BlockSettings::Place place() const { return settings_.place; }

  void declare(Declarations declarations);
  void forward(const Pass& pass, Matrix hidden) const;
  // `gradient` holds the gradient of the block's output, and is replaced by the gradient of its `input`.
  void backward(const Pass& pass, ConstMatrix input, Matrix gradient) const;

 private:
  std::vector<AnyLayer> branches_;
  BlockSettings settings_;
  std::vector<BufferHandle> results_;  // the hidden states after each branch but the last
  TensorHandle factor_;
  int groups_ = 0;
  CarriedHandle held_;  // keeps the input, or the output's gradient, from one group of experts to the next
};

}  // namespace ballast
