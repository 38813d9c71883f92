#pragma once

#include "trainer/kernels/gpu/bodies.h"

// The bodies that add things up: norms, the loss, and sums that go through partial sums in scratch memory.
namespace ballast::gpu {

struct Element {
  ConstMatrix x;
  BALLAST_BODY float operator()(int64_t row, int64_t column) const { return load(x, row, column); }
};

template <typename Value>
struct Squared {
  Value value;
  BALLAST_BODY float operator()(int64_t row, int64_t column) const { return value(row, column) * value(row, column); }
};

// Each row of `sums` takes an equal part of the rows.
template <typename Value>
struct SumColumns {
  Value value;
  int64_t rows;
  Matrix sums;
  Write write;

  BALLAST_BODY void operator()(int64_t part, int64_t column) const {
    float sum = write == Write::add ? load(sums, part, column) : 0;
    const int64_t end = rows * (part + 1) / sums.rows;
    for (int64_t row = rows * part / sums.rows; row < end; ++row) sum += value(row, column);
    store(sums, part, column, sum);
  }
};

template <typename Value>
struct SumRows {
  Value value;
  int64_t columns;
  float* sums;

  template <typename Team>
  BALLAST_BODY void operator()(Team team, int64_t row) const {
    float sum = 0;
    for (int64_t column = team.lane(); column < columns; column += team.size()) sum += value(row, column);
    sum = team.sum(sum);
    if (team.lane() == 0) sums[row] += sum;
  }
};

// The teams take turns at the pieces of the rows.
template <typename Value>
struct SumPieces {
  static constexpr int64_t piece = 4096;
  Value value;
  int64_t rows, columns, teams;
  double* sums;

  template <typename Team>
  BALLAST_BODY void operator()(Team team, int64_t index) const {
    const int64_t pieces = (columns + piece - 1) / piece;
    double sum = 0;
    for (int64_t turn = index; turn < rows * pieces; turn += teams) {
      const int64_t row = turn / pieces;
      const int64_t first = turn % pieces * piece;
      float own = 0;
      for (int64_t column = first + team.lane(); column < first + piece && column < columns; column += team.size())
        own += value(row, column);
      sum += own;
    }
    sum = team.sum(sum);
    if (team.lane() == 0) sums[index] = sum;
  }
};

// Each total has `count` parts, end to end.
struct AddToTotals {
  const double* parts;
  int64_t count;
  double* totals;

  template <typename Team>
  BALLAST_BODY void operator()(Team team, int64_t total) const {
    double sum = 0;
    for (int64_t part = team.lane(); part < count; part += team.size()) sum += parts[total * count + part];
    sum = team.sum(sum);
    if (team.lane() == 0) totals[total] += sum;
  }
};

struct RowScale {
  float mean = 0;
  float scale = 1;

  template <typename Team>
  BALLAST_BODY RowScale(Team team, ConstMatrix x, int64_t row, NormSpec spec) {
    const auto size = static_cast<float>(x.columns);
    if (spec.kind == NormKind::layer) {
      for (int64_t column = team.lane(); column < x.columns; column += team.size()) mean += load(x, row, column);
      mean = team.sum(mean) / size;
    }
    float squares = 0;
    for (int64_t column = team.lane(); column < x.columns; column += team.size()) {
      const float centred = load(x, row, column) - mean;
      squares += centred * centred;
    }
    scale = 1 / sqrtf(team.sum(squares) / size + spec.epsilon);
  }
  BALLAST_BODY float operator()(float value) const { return (value - mean) * scale; }
};

struct Norm {
  ConstMatrix x, weight, bias;
  Matrix y;
  NormSpec spec;

  template <typename Team>
  BALLAST_BODY void operator()(Team team, int64_t row) const {
    const RowScale unit(team, x, row, spec);
    for (int64_t column = team.lane(); column < x.columns; column += team.size()) {
      const float shift = bias.rows == 0 ? 0 : load(bias, 0, column);
      store(y, row, column, unit(load(x, row, column)) * load(weight, 0, column) + shift);
    }
  }
};

// The teams take turns at the rows. Each adds the weight's gradient to its own row of `parts`, if there are any.
struct NormBackward {
  ConstMatrix x, weight, dy;
  Matrix dx, parts;
  int64_t teams;
  NormSpec spec;

  template <typename Team>
  BALLAST_BODY void operator()(Team team, int64_t index) const {
    const auto size = static_cast<float>(x.columns);
    for (int64_t row = index; row < x.rows; row += teams) {
      const RowScale unit(team, x, row, spec);
      float mean = 0;
      float along = 0;
      for (int64_t column = team.lane(); column < x.columns; column += team.size()) {
        const float d_unit = load(dy, row, column) * load(weight, 0, column);
        mean += d_unit;
        along += d_unit * unit(load(x, row, column));
      }
      mean = spec.kind == NormKind::layer ? team.sum(mean) / size : 0;
      along = team.sum(along) / size;
      for (int64_t column = team.lane(); column < x.columns; column += team.size()) {
        const float normed = unit(load(x, row, column));
        const float passed = load(dy, row, column);
        add(dx, row, column, (passed * load(weight, 0, column) - mean - normed * along) * unit.scale);
        if (parts.rows > 0)
          store(parts, index, column, passed * normed + (row == index ? 0 : load(parts, index, column)));
      }
    }
  }
};

// `results` gets each row's loss, and after those, whether each was predicted rightly.
struct CrossEntropy {
  ConstMatrix logits;
  const int32_t* targets;
  Matrix d_logits;
  double* results;
  float scale;

  template <typename Team>
  BALLAST_BODY void operator()(Team team, int64_t row) const {
    const int32_t target = targets[row];
    const float chosen = load(logits, row, target);  // before any lane can replace it by its gradient
    float largest = chosen;
    for (int64_t column = team.lane(); column < logits.columns; column += team.size())
      largest = fmaxf(largest, load(logits, row, column));
    largest = team.max(largest);

    // The target is summed apart, as 1 less its probability would lose its digits when the model is sure.
    float others = 0;
    float earlier_ties = 0;
    for (int64_t column = team.lane(); column < logits.columns; column += team.size()) {
      const float logit = load(logits, row, column);
      others += column == target ? 0 : expf(logit - largest);
      earlier_ties += column < target && logit == largest ? 1.0F : 0.0F;
    }
    others = team.sum(others);
    earlier_ties = team.sum(earlier_ties);
    const float sum = others + expf(chosen - largest);
    if (team.lane() == 0) {
      results[row] = logf(sum) + (largest - chosen);
      results[logits.rows + row] = chosen == largest && earlier_ties == 0 ? 1 : 0;
    }
    for (int64_t column = team.lane(); column < d_logits.columns; column += team.size())
      store(d_logits, row, column,
            (column == target ? -others : expf(load(logits, row, column) - largest)) * (scale / sum));
  }
};

}  // namespace ballast::gpu
