#pragma once

#include <map>

#include "trainer/plan/job.h"

namespace ballast {

// Counts the floating-point operations that training needs, without recomputation or padding. Both the metrics and the
// plan's estimate use the count, and docs/performance.md gives the formula.
struct ModelFlops {
  // The FLOPs of some matrix products, for one token.
  struct Products {
    double forward = 0;
    double training = 0;  // the forward pass, the inputs' gradients and the trained weights' gradients
  };

  explicit ModelFlops(const Job& job);

  double attention_forward(int64_t tokens) const;    // of all the attentions, for a sample of that length
  double of_sample(int64_t tokens) const;            // to train all the blocks on a sample of that length
  double of_label() const { return head.training; }  // to train the head on one labelled token

  // The blocks' products are `tiled` if they run on one tile (a slice of a micro-batch's tokens) at a time, and
  // otherwise `whole`. `head` is the product that gives the logits.
  Products whole, tiled, head;
  Products of_experts;       // the experts' products, which `tiled` counts too
  double experts_share = 1;  // the fraction of a tile's tokens that each expert gets, on average
  double unrepeated = 0;     // the forward FLOPs of the blocks' last products that recomputation skips
  // For each size of attention window, the forward FLOPs for one pair of a token and a token that it attends to.
  std::map<int64_t, double> each_pair;
};

}  // namespace ballast
