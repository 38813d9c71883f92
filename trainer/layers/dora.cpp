#include "trainer/layers/dora.h"

#include "trainer/layers/expansion.h"

namespace ballast {

DoraFactors::DoraFactors(Declarations& declarations, Handle<DeclaredProduct> product, int64_t inputs, int64_t outputs,
                         int64_t widest) {
  using enum BufferShape::Need;
  saved_ = declarations.saved({.columns = outputs, .is_fp32 = true, .rows = 2, .need = for_dora, .product = product});
  a_ = declarations.scratch({.rows = inputs, .need = for_dora_ranks, .product = product});
  b_ = declarations.scratch({.rows = widest, .need = for_dora_ranks, .product = product});
  gram_ = declarations.scratch({.need = for_dora_square, .product = product});
  projected_ = declarations.scratch({.is_fp32 = true, .rows = widest, .need = for_dora_ranks, .product = product});
}

// A row's squared norm is W.W + 2s B.(WA' + (s/2) BAA'). That takes one thin product with W, and no matrix of its size.
void DoraFactors::find_squared_norms(const Pass& pass, const Weights& own, Matrix squares, Matrix spare) const {
  Kernels& kernels = pass.kernels();
  const int64_t rank = own.lora_a.rows;
  const auto shaped = [&](BufferHandle buffer, int64_t rows, int64_t columns) {
    return Matrix(pass.whole(buffer).bytes(), pass.whole(buffer).type, rows, columns);
  };
  const Matrix a = shaped(a_, rank, own.base.columns);
  const Matrix b = shaped(b_, own.base.rows, rank);
  const Matrix gram = shaped(gram_, rank, rank);
  const Matrix projected = shaped(projected_, own.base.rows, rank);
  kernels.convert(own.lora_a.values(), a);
  kernels.convert(own.lora_b.values(), b);
  for_expanded(pass, own.base, [&](int64_t first, ConstMatrix rows) {
    kernels.dot_runs(rows, rows, reshaped(squares, 1).row_range(first, rows.rows));
    kernels.matmul(rows, a, projected.row_range(first, rows.rows), {.transpose_b = true});
  });
  kernels.matmul(a, a, gram, {.transpose_b = true});
  kernels.matmul(b, gram, projected, {.scale = own.lora_scale / 2, .write = Write::add});
  kernels.dot_runs(b, projected, reshaped(spare, 1));
  kernels.scale(spare, squares, 2 * own.lora_scale, Write::add);
}

void DoraFactors::find(const Pass& pass, std::span<const TensorHandle> projections) const {
  for (int64_t column = 0; const TensorHandle handle : projections) {
    const Weights& own = pass.weights(handle);
    const Matrix own_factors = factors(pass).column_range(column, own.base.rows);
    const Matrix inverses = inverse_norms(pass).column_range(column, own.base.rows);
    column += own.base.rows;
    if (own.magnitudes.rows == 0) {
      pass.kernels().fill(own_factors, 1);
      continue;
    }
    find_squared_norms(pass, own, own_factors, inverses);
    pass.kernels().inverse_root(own_factors, inverses);
    pass.kernels().multiply(inverses, own.magnitudes.values(), own_factors, Write::replace);
  }
}

}  // namespace ballast
