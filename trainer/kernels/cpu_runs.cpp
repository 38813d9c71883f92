// The CPU kernels that give each run of a row's columns, such as a head, one number.
#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/float_rows.h"
#include "trainer/kernels/scalar_math.h"

namespace ballast {

using scalar::Floats;

void CpuKernels::fill(Matrix y, float value) {
  FloatRows rows(y);
  for (int64_t row = 0; row < y.rows; ++row) {
    std::fill_n(rows.blank(row), y.columns, value);
    rows.store(row);
  }
}

void CpuKernels::scale_runs(ConstMatrix x, ConstMatrix factors, Matrix y, RunSpec spec) {
  const int64_t size = x.columns / factors.columns;
  for_row_ranges(x, [&](int64_t begin, int64_t end) {
    FloatRows inputs(x);
    FloatRows factor_rows(factors);
    FloatRows outputs(y);
    for (int64_t row = begin; row < end; ++row) {
      const float* input = inputs.read(row);
      const float* own = factor_rows.read(factors.rows == 1 ? 0 : row);
      float* output = outputs.to_write(row, spec.write);
      for (int64_t run = 0; run < factors.columns; ++run)
        write_scaled(input + run * size, spec.takes_sigmoid ? scalar::sigmoid(own[run]) : own[run], output + run * size,
                     spec.write, size);
      outputs.store(row);
    }
  });
}

void CpuKernels::multiply(ConstMatrix x, ConstMatrix factors, Matrix y, Write write) {
  for_row_ranges(x, [&](int64_t begin, int64_t end) {
    FloatRows inputs(x);
    FloatRows factor_rows(factors);
    FloatRows outputs(y);
    for (int64_t row = begin; row < end; ++row) {
      (write == Write::add ? vector::add_product : vector::multiply)(
          inputs.read(row), factor_rows.read(factors.rows == 1 ? 0 : row), outputs.to_write(row, write), x.columns);
      outputs.store(row);
    }
  });
}

void CpuKernels::inverse_root(ConstMatrix x, Matrix y) {
  for (int64_t row = 0; row < x.rows; ++row)
    std::transform(Floats::of(x)[row], Floats::of(x)[row] + x.columns, Floats::of(y)[row], scalar::inverse_root);
}

void CpuKernels::dot_runs(ConstMatrix a, ConstMatrix b, Matrix dots) {
  const int64_t size = a.columns / dots.columns;
  for_row_ranges(a, [&](int64_t begin, int64_t end) {
    FloatRows lefts(a);
    FloatRows rights(b);
    for (int64_t row = begin; row < end; ++row) {
      const float* left = lefts.read(row);
      const float* right = rights.read(row);
      for (int64_t run = 0; run < dots.columns; ++run)
        Floats::of(dots)[row][run] = vector::dot(left + run * size, right + run * size, size);
    }
  });
}

void CpuKernels::weigh_sinks(Matrix log_sums, ConstMatrix sinks, Matrix kept, Matrix lost) {
  FloatRows sink_row(sinks);
  const float* values = sink_row.read(0);
  for (int64_t row = 0; row < log_sums.rows; ++row)
    for (int64_t head = 0; head < log_sums.columns; ++head)
      scalar::weigh_sink(Floats::of(log_sums)[row][head], values[head], Floats::of(kept)[row][head],
                         Floats::of(lost)[row][head]);
}

}  // namespace ballast
