// The CPU kernels that work on one token at a time.
#include <cmath>
#include <numeric>

#include "io/random.h"
#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/float_rows.h"

namespace ballast {
namespace {

// Writes x, centred if need be and divided by its root mean square, to `unit`. Returns the divisor's reciprocal.
float normalize(const float* x, float* unit, int64_t count, NormSpec spec) {
  const auto size = static_cast<float>(count);
  if (spec.kind == NormKind::layer) {
    vector::affine(x, 1, -vector::sum(x, count) / size, unit, count);
    x = unit;
  }
  const float scale = 1 / std::sqrt(vector::dot(x, x, count) / size + spec.epsilon);
  vector::affine(x, scale, 0, unit, count);
  return scale;
}

// Leaves the part of the gradient that passes through the normalisation. It uses up `unit`.
void remove_projection(std::span<float> unit, std::span<float> d_unit, NormKind kind) {
  const int64_t count = std::ssize(unit);
  const auto size = static_cast<float>(count);
  const float mean = kind == NormKind::layer ? vector::sum(d_unit.data(), count) / size : 0;
  vector::affine(unit.data(), -vector::dot(d_unit.data(), unit.data(), count) / size, -mean, unit.data(), count);
  vector::add_scaled(unit.data(), 1, d_unit.data(), count);
}

std::vector<float> with_offset(ConstMatrix weight, NormSpec spec) {
  std::vector<float> weights(static_cast<size_t>(weight.columns));
  vector::affine(FloatRows(weight).read(0), 1, spec.weight_offset, weights.data(), weight.columns);
  return weights;
}

void turn_neighbours(float* head, const float* cosines, const float* sines, float direction, int64_t pairs) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float a = head[2 * pair];
    const float b = head[2 * pair + 1];
    head[2 * pair] = a * cosines[pair] - b * sines[pair] * direction;
    head[2 * pair + 1] = b * cosines[pair] + a * sines[pair] * direction;
  }
}

// vector::exponentiate, with a sum that stays accurate over a whole vocabulary.
double exponentiate_in_pieces(const float* x, float shift, float* y, int64_t count) {
  double sum = 0;
  for (int64_t first = 0; first < count; first += piece_elements)
    sum += vector::exponentiate(x + first, shift, y + first, std::min(piece_elements, count - first));
  return sum;
}

}  // namespace

void CpuKernels::norm(ConstMatrix x, ConstMatrix weight, ConstMatrix bias, Matrix y, NormSpec spec) {
  const int64_t count = weight.columns;
  const std::vector<float> weights = with_offset(weight, spec);
  FloatRows bias_row(bias);
  const float* biases = bias_row.read(0);
  for_row_ranges(x, [&](int64_t begin, int64_t end) {
    FloatRows inputs(x);
    FloatRows outputs(y);
    std::vector<float> unit(weights.size());
    for (int64_t row = begin; row < end; ++row) {
      const float* input = inputs.read(row);
      float* output = outputs.to_write(row, spec.write);
      for (int64_t first = 0; first < x.columns; first += count) {
        normalize(input + first, unit.data(), count, spec);
        (spec.write == Write::add ? vector::add_product : vector::multiply)(unit.data(), weights.data(), output + first,
                                                                            count);
      }
      if (biases != nullptr) vector::add_scaled(biases, 1, output, count);
      outputs.store(row);
    }
  });
}

void CpuKernels::norm_backward(ConstMatrix x, ConstMatrix weight, ConstMatrix dy, Matrix dx, Matrix d_weight,
                               Matrix d_bias, NormSpec spec) {
  add_bias_backward(dy, d_bias);
  const int64_t count = weight.columns;
  const std::vector<float> weights = with_offset(weight, spec);
  // A fixed number of groups, each with its own sum, keeps the result independent of the number of threads.
  constexpr int64_t groups = 16;
  std::vector<float> sums(static_cast<size_t>(d_weight.empty() ? 0 : groups * count));
  aten::parallel_for(groups, x.rows * x.columns < elements_per_task ? groups : 1, [&](int64_t begin, int64_t end) {
    FloatRows inputs(x);
    FloatRows gradients(dy);
    FloatRows outputs(dx);
    std::vector<float> unit(static_cast<size_t>(count));
    std::vector<float> d_unit(unit.size());
    for (int64_t group = begin; group < end; ++group) {
      ColumnSums own(sums.empty() ? nullptr : &sums[group * count], sums.empty() ? 0 : count);
      for (int64_t row = x.rows * group / groups; row < x.rows * (group + 1) / groups; ++row) {
        const float* input = inputs.read(row);
        const float* gradient = gradients.read(row);
        float* output = outputs.to_write(row, spec.write);
        for (int64_t first = 0; first < x.columns; first += count) {
          const float scale = normalize(input + first, unit.data(), count, spec);
          if (!sums.empty())
            vector::add_product(gradient + first, unit.data(), own.for_row((row * x.columns + first) / count), count);
          vector::multiply(gradient + first, weights.data(), d_unit.data(), count);
          remove_projection(unit, d_unit, spec.kind);
          write_scaled(d_unit.data(), scale, output + first, spec.write, count);
        }
        outputs.store(row);
      }
    }
  });
  if (!sums.empty()) add_bias_backward(matrix_of(sums.data(), groups, count), d_weight);
}

void CpuKernels::rotate(Matrix heads, ConstMatrix table, Indices positions, RotarySpec spec) {
  const int64_t pairs = table.columns / 2;
  const float direction = spec.backward ? -1 : 1;
  for_row_ranges(heads, [&](int64_t begin, int64_t end) {
    FloatRows rows(heads);
    for (int64_t row = begin; row < end; ++row) {
      const auto* cosines = reinterpret_cast<const float*>(table.row_range(positions[row], 1).data);
      float* values = rows.read(row);
      for (float* head = values; head < values + heads.columns; head += spec.head_size) {
        if (spec.interleaved) {
          turn_neighbours(head, cosines, cosines + pairs, direction, pairs);
        } else {
          vector::turn(head, head + pairs, cosines, cosines + pairs, direction, pairs);
        }
      }
      rows.store(row);
    }
  });
}

void CpuKernels::activate(ConstMatrix gate, ConstMatrix up, Matrix y, Activation activation) {
  for_row_ranges(up, [&](int64_t begin, int64_t end) {
    FloatRows gates(gate);
    FloatRows ups(up);
    FloatRows outputs(y);
    for (int64_t row = begin; row < end; ++row) {
      vector::activate(activation, gates.read(row), ups.read(row), outputs.blank(row), up.columns);
      outputs.store(row);
    }
  });
}

void CpuKernels::activate_backward(Matrix gate, Matrix up, Matrix dy, Activation activation) {
  for_row_ranges(up, [&](int64_t begin, int64_t end) {
    FloatRows gates(gate);
    FloatRows ups(up);
    FloatRows gradients(dy);
    for (int64_t row = begin; row < end; ++row) {
      vector::activate_backward(activation, gates.read(row), ups.read(row), gradients.read(row), up.columns);
      gradients.store(row);
      gates.store(row);
      ups.store(row);
    }
  });
}

void CpuKernels::dropout(ConstMatrix x, Indices token_keys, Matrix y, DropoutSpec spec) {
  for_row_ranges(x, [&](int64_t begin, int64_t end) {
    FloatRows inputs(x);
    FloatRows outputs(y);
    std::vector<float> addend(static_cast<size_t>(spec.write == Write::add ? x.columns : 0));
    for (int64_t row = begin; row < end; ++row) {
      const uint64_t key = mix(spec.key, static_cast<uint32_t>(token_keys[row]));
      float* dropped = addend.empty() ? outputs.blank(row) : addend.data();
      vector::dropout(inputs.read(row), key, spec.probability, dropped, x.columns);
      if (!addend.empty()) vector::add_scaled(dropped, 1, outputs.read(row), x.columns);
      outputs.store(row);
    }
  });
}

void CpuKernels::add_noise(Indices token_keys, Matrix y, NoiseSpec spec) {
  for_row_ranges(y, [&](int64_t begin, int64_t end) {
    FloatRows outputs(y);
    for (int64_t row = begin; row < end; ++row) {
      const uint64_t key = mix(spec.key, static_cast<uint32_t>(token_keys[row]));
      float* values = outputs.read(row);
      for (int64_t column = 0; column < y.columns; ++column)
        values[column] += spec.bound * (2 * uniform(key, column) - 1);
      outputs.store(row);
    }
  });
}

void CpuKernels::capped_softmax(ConstMatrix scores, Indices positions, ConstMatrix d_weights, Matrix weights,
                                Matrix d_scores, SoftmaxSpec spec) {
  for_row_ranges(scores, [&](int64_t begin, int64_t end) {
    FloatRows inputs(scores);
    FloatRows passed(d_weights);
    FloatRows outputs(weights);
    FloatRows gradients(d_scores);
    std::vector<float> capped(static_cast<size_t>(scores.columns));
    for (int64_t row = begin; row < end; ++row) {
      const int64_t count = std::min<int64_t>(positions[row] + 1, spec.window);
      const int64_t first = spec.diagonal + row + 1 - count;
      const auto seen_part = [&](float* values) {
        return std::fill_n(values, scores.columns, 0.0F) - scores.columns + first;
      };
      float* output = seen_part(outputs.blank(row));
      vector::cap(inputs.read(row) + first, spec.cap, capped.data(), count);
      const double sum = exponentiate_in_pieces(capped.data(), vector::max(capped.data(), count), output, count);
      vector::affine(output, static_cast<float>(1 / sum), 0, output, count);
      outputs.store(row);
      if (d_scores.empty()) continue;
      float* gradient = seen_part(gradients.blank(row));
      const float* d_output = passed.read(row) + first;
      vector::affine(d_output, 1, -vector::dot(d_output, output, count), gradient, count);
      vector::multiply(gradient, output, gradient, count);
      vector::cap_backward(capped.data(), spec.cap, gradient, count);
      gradients.store(row);
    }
  });
}

void CpuKernels::cross_entropy(ConstMatrix logits, Indices targets, std::span<const float> weights, Matrix d_logits,
                               std::span<float> losses, std::span<double> totals, LossSpec spec) {
  const int64_t count = logits.columns;
  std::vector<double> exact(targets.size());
  std::vector<double> hits(targets.size());
  for_row_ranges(logits, [&](int64_t begin, int64_t end) {
    FloatRows inputs(logits);
    FloatRows outputs(d_logits);
    std::vector<float> unused(static_cast<size_t>(d_logits.empty() ? count : 0));
    std::vector<float> capped(static_cast<size_t>(spec.cap > 0 ? count : 0));
    for (int64_t row = begin; row < end; ++row) {
      const float* input = inputs.read(row);
      if (spec.cap > 0) vector::cap(std::exchange(input, capped.data()), spec.cap, capped.data(), count);
      const int32_t target = targets[row];
      const float largest = vector::max(input, count);
      const float margin = largest - input[target];
      hits[row] = static_cast<double>(margin == 0 && std::find(input, input + target, largest) == input + target);
      float* output = d_logits.empty() ? unused.data() : outputs.blank(row);
      // The target is summed apart, as 1 less its probability would lose its digits when the model is sure.
      const double others =
          exponentiate_in_pieces(input, largest, output, target) +
          exponentiate_in_pieces(input + target + 1, largest, output + target + 1, count - target - 1);
      const double sum = others + std::exp(-margin);
      exact[row] = std::log(sum) + margin;
      if (!losses.empty()) losses[row] = static_cast<float>(exact[row]);
      if (d_logits.empty()) continue;
      const float scale = weights.empty() ? spec.scale : spec.scale * weights[row];
      vector::affine(output, static_cast<float>(scale / sum), 0, output, count);
      output[target] = static_cast<float>(-scale * others / sum);
      if (spec.cap > 0) vector::cap_backward(input, spec.cap, output, count);
      outputs.store(row);
    }
  });
  totals[0] = std::accumulate(exact.begin(), exact.end(), totals[0]);
  totals[1] = std::accumulate(hits.begin(), hits.end(), totals[1]);
}

}  // namespace ballast
