// DoRA (Liu et al., 2024) scales each row of an adapted matrix, W + sBA, to a length that is trained. So it multiplies
// each column of the product by a factor: the magnitude over the row's norm. As in PEFT, that norm has no gradient.
#pragma once

#include "trainer/layers/pass.h"

namespace ballast {

// DoRA (Liu et al., 2024) scales each row of an adapted matrix, W + sBA, to a trained length, the row's magnitude. That
// is the same as multiplying each output column by a factor: the magnitude divided by the row's norm. This class
// computes the factors for the projections of one Linear. As in PEFT, no gradient flows through the norm.
class DoraFactors {
 public:
  DoraFactors() = default;
  // `outputs` counts the outputs of all the projections together, and `widest` the outputs of the largest one.
  DoraFactors(Declarations& declarations, Handle<DeclaredProduct> product, int64_t inputs, int64_t outputs,
              int64_t widest);

  bool is_used(const Pass& pass) const { return pass.whole(saved_).columns > 0; }

  // Computes and saves what factors() and inverse_norms() return, each as one fp32 row with an entry for each output. A
  // projection with no adapter has factors of 1.
  void find(const Pass& pass, std::span<const TensorHandle> projections) const;
  Matrix factors(const Pass& pass) const { return pass.whole(saved_).row_range(0, 1); }
  Matrix inverse_norms(const Pass& pass) const { return pass.whole(saved_).row_range(1, 1); }

 private:
  void find_squared_norms(const Pass& pass, const Weights& own, Matrix squares, Matrix spare) const;

  BufferHandle saved_, a_, b_, gram_, projected_;
};

}  // namespace ballast
