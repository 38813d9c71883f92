// DoRA (Liu et al., 2024) scales each row of an adapted matrix, W + sBA, to a length that is trained. So it multiplies
// each column of the product by a factor: the magnitude over the row's norm. As in PEFT, that norm has no gradient.
#pragma once

#include "trainer/layers/pass.h"

namespace ballast {

class DoraFactors {
 public:
  DoraFactors() = default;
  // `outputs` are those of all the projections together, and `widest` those of the largest.
  DoraFactors(Declarations& declarations, Handle<DeclaredProduct> product, int64_t inputs, int64_t outputs,
              int64_t widest);

  bool is_used(const Pass& pass) const { return pass.whole(saved_).columns > 0; }

  // The other two give what this has saved, as a row in fp32. A projection with no adapter has factors of 1.
  void find(const Pass& pass, std::span<const TensorHandle> projections) const;
  Matrix factors(const Pass& pass) const { return pass.whole(saved_).row_range(0, 1); }
  Matrix inverse_norms(const Pass& pass) const { return pass.whole(saved_).row_range(1, 1); }

 private:
  void find_squared_norms(const Pass& pass, const Weights& own, Matrix squares, Matrix spare) const;

  BufferHandle saved_, a_, b_, gram_, projected_;
};

}  // namespace ballast
