#pragma once

#include "io/model/quantized.h"
#include "trainer/kernels/gpu/bodies.h"
#include "trainer/kernels/random.h"

// The bodies that move and transform single elements.
namespace ballast::gpu {

struct Zero {
  Matrix to;
  BALLAST_BODY void operator()(int64_t row, int64_t column) const { store(to, row, column, 0); }
};

struct Convert {
  ConstMatrix from;
  Matrix to;
  BALLAST_BODY void operator()(int64_t row, int64_t column) const { store(to, row, column, load(from, row, column)); }
};

// One that isn't fused with a later addition. bitsandbytes rounds both.
BALLAST_BODY inline float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

struct ExpandNf4 {
  const Nf4Block* blocks;
  const Levels* levels;
  Matrix to;

  BALLAST_BODY void operator()(int64_t row, int64_t column) const {
    const int64_t element = row * to.columns + column;
    const Nf4Block& block = blocks[element / Nf4Block::elements];
    const int64_t at = element % Nf4Block::elements;
    const float deviation = rounded_product(levels->with_sign[block.magnitudes[at / Nf4Block::group]], block.scale);
    const uint8_t pair = block.codes[at / 2];
    store(to, row, column, levels->nf4[at % 2 == 0 ? pair / 16 : pair % 16] * (deviation + block.offset));
  }
};

struct ExpandInt8 {
  const Int8Block* blocks;
  Matrix to;

  BALLAST_BODY void operator()(int64_t row, int64_t column) const {
    const int64_t element = row * to.columns + column;
    const Int8Block& block = blocks[element / Int8Block::elements];
    const int64_t at = element % Int8Block::elements;
    store(to, row, column, static_cast<float>(block.codes[at]) * block.scales[at / Int8Block::group]);
  }
};

struct AddBias {
  ConstMatrix bias;
  Matrix y;
  BALLAST_BODY void operator()(int64_t row, int64_t column) const { add(y, row, column, load(bias, 0, column)); }
};

struct GatherRows {
  ConstMatrix table;
  const int32_t* indices;
  Matrix rows;
  BALLAST_BODY void operator()(int64_t row, int64_t column) const {
    store(rows, row, column, load(table, indices[row], column));
  }
};

// Each row of the table belongs to one group, which adds to it in the order of the tokens.
struct ScatterRows {
  static constexpr int32_t groups = 64;
  ConstMatrix rows;
  const int32_t* indices;
  Matrix table;
  int32_t skipped;

  BALLAST_BODY void operator()(int64_t group, int64_t column) const {
    for (int64_t row = 0; row < rows.rows; ++row) {
      const int32_t index = indices[row];
      if (index % groups == group && index != skipped) add(table, index, column, load(rows, row, column));
    }
  }
};

// A column is a pair that turns, in any head.
struct Rotate {
  Matrix heads;
  ConstMatrix table;
  const int32_t* positions;
  RotarySpec spec;

  BALLAST_BODY void operator()(int64_t row, int64_t column) const {
    const auto pairs = static_cast<int32_t>(table.columns / 2);
    const int64_t pair = static_cast<int32_t>(column) % pairs;
    const int64_t first = static_cast<int32_t>(column) / pairs * spec.head_size + (spec.interleaved ? 2 * pair : pair);
    const int64_t second = first + (spec.interleaved ? 1 : pairs);
    const float cosine = load(table, positions[row], pair);
    const float sine = load(table, positions[row], pairs + pair) * (spec.backward ? -1.0F : 1.0F);
    const float a = load(heads, row, first);
    const float b = load(heads, row, second);
    store(heads, row, first, a * cosine - b * sine);
    store(heads, row, second, b * cosine + a * sine);
  }
};

// SiLU and GELU's tanh form are both x * sigmoid(linear * x + cubic * x^3). The exact GELU is x times the normal
// distribution.
struct Gate {
  float linear;
  float cubic;
  bool is_normal = false;

  static Gate of(Activation activation) {
    return activation == Activation::swiglu ? Gate{1, 0}
                                            : Gate{gelu_linear, gelu_cubic, activation == Activation::gelu_erf};
  }
  BALLAST_BODY float opening(float x) const {
    return is_normal ? erfcf(-x * root_half) / 2 : 1 / (1 + expf(-x * (linear + cubic * x * x)));
  }
  BALLAST_BODY float value(float x) const { return x * opening(x); }
  BALLAST_BODY float slope(float x) const {
    const float open = opening(x);
    if (is_normal) return open + x * normal_peak * expf(-x * x / 2);
    return open + x * open * (1 - open) * (linear + 3 * cubic * x * x);
  }
};

struct Activate {
  ConstMatrix gate, up;
  Matrix y;
  Gate function;

  BALLAST_BODY void operator()(int64_t row, int64_t column) const {
    const float x = load(up, row, column);
    store(y, row, column, gate.rows == 0 ? function.value(x) : function.value(load(gate, row, column)) * x);
  }
};

struct ActivateBackward {
  Matrix gate, up;
  ConstMatrix dy;
  Gate function;

  BALLAST_BODY void operator()(int64_t row, int64_t column) const {
    const float passed = load(dy, row, column);
    const float x = load(up, row, column);
    if (gate.rows == 0) {
      store(up, row, column, passed * function.slope(x));
      return;
    }
    const float gating = load(gate, row, column);
    store(gate, row, column, passed * x * function.slope(gating));
    store(up, row, column, passed * function.value(gating));
  }
};

struct Dropout {
  ConstMatrix x;
  const int32_t* token_keys;
  Matrix y;
  DropoutSpec spec;

  BALLAST_BODY void operator()(int64_t row, int64_t column) const {
    const float draw = uniform(mix(spec.key, static_cast<uint32_t>(token_keys[row])), static_cast<uint64_t>(column));
    const float value = load(x, row, column) * (draw < spec.probability ? 0.0F : 1 / (1 - spec.probability));
    store(y, row, column, spec.write == Write::add ? load(y, row, column) + value : value);
  }
};

}  // namespace ballast::gpu
