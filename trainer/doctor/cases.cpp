#include "trainer/doctor/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "io/weights/quantized.h"
#include "trainer/kernels/nibbles.h"
#include "trainer/kernels/reference.h"
#include "trainer/plan/attention_scratch.h"
#include "trainer/plan/limits.h"

namespace ballast::doctor {
namespace {

using Cases = std::vector<Case>;
constexpr NumberType fp32 = NumberType::fp32;
constexpr std::array all_types{fp32, NumberType::bf16, NumberType::fp16};

struct Shape {
  int64_t rows;
  int64_t columns;
};

using ShapedRun = std::function<void(Kernels&, Operands&, Shape)>;

void add_shape(Cases& cases, const std::string& name, const ShapedRun& run, Shape shape, Size size) {
  cases.push_back({fmt::format("{} {}x{}", name, shape.rows, shape.columns), size,
                   [=](Kernels& kernels, Operands& make) { run(kernels, make, shape); }});
}

// Adds a case for no tokens, for less than a vector, for vectors and a tail, for whole vectors, and for rows longer
// than a piece. The real ones have over 2^20 elements: in rows as wide as a model's, and in over 65,535 short rows.
void for_shapes(Cases& cases, const std::string& name, const ShapedRun& run) {
  for (const Shape shape : {Shape{0, 5}, {1, 3}, {19, 53}, {5, 72}}) add_shape(cases, name, run, shape, Size::small);
  for (const Shape shape : {Shape{17, 4099}, {35, 1040}}) add_shape(cases, name, run, shape, Size::large);
  for (const Shape shape : {Shape{257, 4096}, {65543, 16}}) add_shape(cases, name, run, shape, Size::real);
}

// Every number of a half type; or in fp32, numbers at and beside the ties of both, overflows and subnormals included.
void convert_every_number(Kernels& kernels, Operands& make) {
  make.require_exact_values();
  constexpr std::array<uint32_t, 9> endings{0, 1, 0xFFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000};
  const Matrix from = make.output(make.type() == fp32 ? std::ssize(endings) : 1, 1 << 16);
  for (int64_t row = 0; row < from.rows; ++row) {
    for (uint32_t leading = 0; leading < from.columns; ++leading) {
      const uint32_t single = leading << 16U | endings[row];
      const auto half = static_cast<uint16_t>(leading);
      from.type == fp32 ? std::memcpy(from.at(row, leading), &single, 4) : std::memcpy(from.at(row, leading), &half, 2);
    }
  }
  for (const NumberType type : all_types)
    if (type != from.type) kernels.convert(from, make.output(type, from.rows, from.columns));
}

template <typename Block, typename... Offset>
void expand(Kernels& kernels, Operands& make, Shape shape, Quantization format, Offset... offset) {
  make.require_exact_values();
  const int64_t count = shape.rows * shape.columns;
  const Bytes blocks = make.bytes(divide_up(count, Block::elements) * int64_t{sizeof(Block)});
  quantize(make.floats(count), offset..., as_span<Block>(blocks));
  kernels.dequantize(format, blocks, make.dense_output(shape.rows, shape.columns));
}

void add_moves(Cases& cases) {
  cases.push_back({"convert every number", Size::large, convert_every_number});
  // A block of a GPU's threads takes at most 256 rows, and a grid has room for 65,535 blocks.
  cases.push_back({"convert more rows than a grid covers", Size::real, [](Kernels& kernels, Operands& make) {
                     if (make.type() != NumberType::fp16) return;  // one type is enough for so slow a case
                     make.require_exact_values();
                     constexpr int64_t rows = 65535 * 256 + 300;
                     const Matrix from(make.input(1, rows).bytes(), make.type(), rows, 1);
                     kernels.convert(from, {make.dense_output(1, rows).bytes(), make.type(), rows, 1});
                   }});
  for_shapes(cases, "convert", [](Kernels& kernels, Operands& make, Shape shape) {
    make.require_exact_values();
    const Matrix from = make.input(shape.rows, shape.columns);
    for (const NumberType type : all_types) kernels.convert(from, make.output(type, shape.rows, shape.columns));
  });
  for_shapes(cases, "dequantize", [](Kernels& kernels, Operands& make, Shape shape) {
    expand<Nf4Block>(kernels, make, shape, Quantization::nf4, 0.9F);
    expand<Int8Block>(kernels, make, shape, Quantization::int8);
  });
  for_shapes(cases, "scale", [](Kernels& kernels, Operands& make, Shape shape) {
    const Matrix x = make.input(shape.rows, shape.columns);
    kernels.scale(x, make.input(shape.rows, shape.columns), 0.3F, Write::add);
    kernels.scale(x, x, -1.7F, Write::replace);
  });
  for_shapes(cases, "add_bias", [](Kernels& kernels, Operands& make, Shape shape) {
    const Matrix bias = make.input(1, shape.columns);
    const Matrix dy = make.input(shape.rows, shape.columns);
    kernels.add_bias(bias, make.input(shape.rows, shape.columns));
    kernels.add_bias_backward(dy, make.input(fp32, 1, shape.columns));
    kernels.add_bias_backward(dy, {});
  });
  for_shapes(cases, "gather_rows and scatter_rows", [](Kernels& kernels, Operands& make, Shape shape) {
    const Indices indices = make.indices(shape.rows, 0, 7);
    const Matrix table = make.input(7, shape.columns);
    const Matrix rows = make.input(shape.rows, shape.columns);
    kernels.gather_rows(table, indices, make.output(fp32, shape.rows, shape.columns));
    for (const int32_t skipped : {-1, 2})
      kernels.scatter_rows(rows, indices, make.input(fp32, 7, shape.columns), skipped);
    kernels.scatter_rows(rows, indices, {}, -1);
  });
}

// The head's three products, on padded rows of logits. Its weights are too large for a GPU to copy.
void multiply_by_a_head(Kernels& kernels, Operands& make) {
  constexpr int64_t tokens = 24;
  constexpr int64_t hidden = 272;
  constexpr int64_t vocabulary = 32001;
  const auto padded = [&](NumberType type, Range range) {
    return make.input(type, tokens, round_up(vocabulary, product_alignment), range).column_range(0, vocabulary);
  };
  const Matrix x = make.input(tokens, hidden);
  const Matrix weights = make.input(vocabulary, hidden);
  const Matrix d_logits = padded(make.type(), {-0.01F, 0.01F});
  kernels.matmul(x, weights, padded(fp32, {}), {.transpose_b = true});
  kernels.matmul(d_logits, weights, make.input(fp32, tokens, hidden, {-8, 8}), {.write = Write::add});
  kernels.matmul(d_logits, x, make.output(fp32, vocabulary, hidden), {.transpose_a = true});
}

using Sides = std::array<int64_t, 3>;

void multiply_and_add(Kernels& kernels, Operands& make, Sides sides, int turns) {
  const int64_t rows = sides[0];
  const int64_t columns = sides[1];
  const int64_t depth = sides[2];
  const auto multiply = [&](Range range, float scale, Write write, Matrix c) {
    const Product product{turns / 2 == 1, turns % 2 == 1, scale, write};
    const Matrix a = product.transpose_a ? make.input(depth, rows, range) : make.input(rows, depth, range);
    const Matrix b = product.transpose_b ? make.input(columns, depth, range) : make.input(depth, columns, range);
    kernels.matmul(a, b, c, product);
  };
  multiply({}, -0.7F, Write::replace, make.output(rows, columns));
  // On an H100, cuBLAS rounds a product to a half type before it adds it. A product of small whole numbers is exact, so
  // the sum has one right answer either way.
  if (turns < 2 && make.type() != fp32) {
    multiply({.is_whole = true}, -0.5F, Write::add, make.input(rows, columns));
  } else {
    multiply({}, -0.7F, Write::add, make.input(fp32, rows, columns));
  }
}

// The three products of two adapters' B matrices, which lie end to end.
void multiply_in_parts(Kernels& kernels, Operands& make, Sides sides) {
  const auto [tokens, outputs, rank] = sides;
  const Matrix low = make.input(tokens, 2 * rank);
  const Matrix weights = make.input(2 * outputs, rank);
  const Matrix dy = make.input(tokens, 2 * outputs);
  kernels.matmul(low, weights, make.output(tokens, 2 * outputs), {.transpose_b = true, .scale = 2, .parts = 2});
  kernels.matmul(dy, weights, make.output(tokens, 2 * rank), {.parts = 2});
  kernels.matmul(dy, low, make.input(fp32, 2 * outputs, rank), {.transpose_a = true, .write = Write::add, .parts = 2});
}

void add_products(Cases& cases) {
  for (const Sides sides : {Sides{7, 11, 3}, {9, 24, 8}, {1024, 1024, 16}})
    cases.push_back({fmt::format("matmul in parts of {}x{}x{}", sides[0], sides[1], sides[2]),
                     sides[0] > 1000 ? Size::real : Size::small,
                     [=](Kernels& kernels, Operands& make) { multiply_in_parts(kernels, make, sides); }});
  // Rows, columns and depth. Of the large ones, three span several blocks, each in one direction. The real ones are a
  // block's product, which is aligned for tensor cores; one that isn't; and an adapter's of rank 4.
  std::vector<std::pair<Sides, Size>> sizes;
  for (const Sides sides : {Sides{0, 5, 3}, {4, 5, 0}, {1, 1, 1}, {7, 16, 33}, {13, 37, 5}, {24, 16, 32}})
    sizes.emplace_back(sides, Size::small);
  for (const Sides sides : {Sides{50, 83, 19}, {1031, 9, 21}, {11, 531, 37}, {101, 135, 787}})
    sizes.emplace_back(sides, Size::large);
  for (const Sides sides : {Sides{1024, 1024, 256}, {1021, 1027, 131}, {1024, 4, 1024}})
    sizes.emplace_back(sides, Size::real);
  for (const auto& sized : sizes) {
    const Sides sides = sized.first;
    for (const int turns : {0, 1, 2, 3}) {
      const auto run = [sides, turns](Kernels& kernels, Operands& make) {
        multiply_and_add(kernels, make, sides, turns);
      };
      cases.push_back(
          {fmt::format("matmul {}x{}x{} transposing {:02b}", sides[0], sides[1], sides[2], turns), sized.second, run});
    }
  }
  cases.push_back({"matmul of a head with an odd vocabulary", Size::real, multiply_by_a_head});
  cases.push_back({"matmul beyond the range of fp16", Size::small, [](Kernels& kernels, Operands& make) {
                     const Matrix a = make.input(9, 20, {-300, 300});
                     const Matrix b = make.input(20, 21, {-300, 300});
                     kernels.matmul(a, b, make.output(9, 21), {});
                   }});
}

void add_norms(Cases& cases, const std::string& name, NormKind kind) {
  const bool biased = kind == NormKind::layer;
  const NormSpec spec{kind, 1e-2F};
  const NormSpec adding{kind, 1e-2F, Write::add};
  for_shapes(cases, name, [=](Kernels& kernels, Operands& make, Shape shape) {
    const auto [rows, columns] = shape;
    const Matrix x = make.input(rows, columns, {-1, 3});
    const Matrix weight = make.input(1, columns);
    const Matrix bias = biased ? make.input(1, columns) : Matrix();
    kernels.norm(x, weight, bias, make.output(rows, columns), spec);
    if (columns < 100)
      kernels.norm(x, make.input(NumberType::bf16, 1, columns), bias, make.output(rows, columns),
                   spec);  // as on a V100 in a job that stores bf16
  });
  for_shapes(cases, name + "_backward", [=](Kernels& kernels, Operands& make, Shape shape) {
    const auto [rows, columns] = shape;
    const Matrix x = make.input(rows, columns, {-1, 3});
    const Matrix weight = make.input(1, columns);
    const Matrix dy = make.input(rows, columns);
    const Matrix d_weight = make.input(fp32, 1, columns);
    const Matrix d_bias = biased ? make.input(fp32, 1, columns) : Matrix();
    kernels.norm_backward(x, weight, dy, make.input(rows, columns), d_weight, d_bias, adding);
    kernels.norm_backward(x, weight, dy, make.input(fp32, rows, columns), {}, {}, adding);
  });
}

// As Gemma's: by head, with 1 + w, adding to its output, and going back in place.
void add_norm_by_head(Cases& cases, Shape shape, Size size) {
  const auto forward = [](Kernels& kernels, Operands& make, Shape head) {
    const Matrix x = make.input(head.rows, 3 * head.columns, {-1, 3});
    const Matrix weight = make.input(1, head.columns);
    kernels.norm(x, weight, {}, make.input(x.rows, x.columns), {NormKind::rms, 1e-2F, Write::add, 1});
  };
  const auto backward = [](Kernels& kernels, Operands& make, Shape head) {
    const Matrix x = make.input(head.rows, 3 * head.columns, {-1, 3});
    const Matrix weight = make.input(1, head.columns);
    const Matrix dy = make.input(x.rows, x.columns);
    kernels.norm_backward(x, weight, dy, dy, make.input(fp32, 1, head.columns), {},
                          {NormKind::rms, 1e-2F, Write::replace, 1});
  };
  add_shape(cases, "norm by head", forward, shape, size);
  add_shape(cases, "norm_backward by head", backward, shape, size);
}

void capped_softmax(Kernels& kernels, Operands& make, Shape shape) {
  const auto [rows, earlier] = shape;
  const Matrix scores = make.input(fp32, rows, earlier + rows, {-4, 4});
  const Matrix d_weights = make.input(fp32, rows, scores.columns);
  const Indices positions = make.indices(rows, 0, static_cast<int32_t>(earlier) + 1);
  kernels.capped_softmax(scores, positions, {}, make.output(rows, scores.columns), {}, {earlier, earlier + 1, 2});
  const Matrix weights = make.output(rows, scores.columns);
  kernels.capped_softmax(scores, positions, d_weights, weights, make.output(rows, scores.columns),
                         {earlier, earlier / 2 + 1, 2});
}

Size size_by_tokens(int64_t tokens) {
  if (tokens > 1000) return Size::real;
  return tokens > 100 ? Size::large : Size::small;
}

void add_rotations(Cases& cases) {
  // Tokens, a head's size, and how much of it turns.
  for (const auto& size : std::vector<std::array<int64_t, 3>>{
           {0, 2, 2}, {1, 2, 2}, {9, 38, 38}, {5, 48, 32}, {201, 64, 22}, {22000, 16, 16}}) {
    const auto run = [=](Kernels& kernels, Operands& make) {
      const auto [tokens, head_size, turned] = size;
      const Matrix table = make.input(fp32, 11, turned);
      const Indices positions = make.indices(tokens, 0, 11);
      for (const bool interleaved : {false, true})
        for (const bool backward : {false, true})
          kernels.rotate(make.input(tokens, 3 * head_size), table, positions, {head_size, interleaved, backward});
    };
    cases.push_back(
        {fmt::format("rotate {} tokens, {} of {}", size[0], size[2], size[1]), size_by_tokens(size[0]), run});
  }
}

void add_activations(Cases& cases, const std::string& name, Activation activation) {
  const auto run = [=](Kernels& kernels, Operands& make, Shape shape, Range range) {
    const auto [rows, columns] = shape;
    const Matrix gate = is_gated(activation) ? make.input(rows, columns, range) : Matrix();
    const Matrix up = make.input(rows, columns, range);
    kernels.activate(gate, up, make.output(rows, columns), activation);
    kernels.activate_backward(gate, up, make.input(rows, columns), activation);
  };
  for_shapes(cases, name, [=](Kernels& kernels, Operands& make, Shape shape) { run(kernels, make, shape, {-6, 6}); });
  cases.push_back({name + " far from zero", Size::small,
                   [=](Kernels& kernels, Operands& make) { run(kernels, make, {9, 35}, {-400, 400}); }});
}

void add_dropout(Cases& cases) {
  for_shapes(cases, "noise", [](Kernels& kernels, Operands& make, Shape shape) {
    const Indices keys = make.indices(shape.rows, -1000, 1000);
    kernels.add_noise(keys, make.input(shape.rows, shape.columns), {0xFEDCBA9876543210, 0.7F});
  });
  for_shapes(cases, "dropout", [](Kernels& kernels, Operands& make, Shape shape) {
    const auto [rows, columns] = shape;
    const Matrix x = make.input(rows, columns);
    const Indices keys = make.indices(rows, -1000, 1000);
    kernels.dropout(x, keys, make.output(rows, columns), {0xFEDCBA9876543210, 0.3F, Write::replace});
    kernels.dropout(x, keys, make.input(fp32, rows, columns), {7, 0.05F, Write::add});
  });
}

// Enough for either operator on the longest sample and little more, so that a GPU needs several calls.
int64_t workspace_bytes(int64_t heads, int64_t key_heads, NumberType type, const AttentionSpec& spec) {
  int64_t longest = 0;
  for (size_t end = 1; end < spec.sample_edges.size(); ++end)
    longest = std::max<int64_t>(longest, spec.sample_edges[end] - spec.sample_edges[end - 1]);
  int64_t bytes = 0;
  for (const int capability : {70, 80}) {
    AttentionShape shape(heads, key_heads, spec.head_size, type, capability, false);
    shape.copied = true;
    bytes = std::max(bytes, attention_scratch_bytes(shape, {longest + 8, 2, longest}));
  }
  return bytes;
}

// The tokens are the first of a sample, the last that fits, and one between.
void add_cached_attention(Cases& cases, int64_t heads, int64_t key_heads, CacheSpec spec) {
  const auto run = [=](Kernels& kernels, Operands& make) {
    make.mark_as_attention();
    const Matrix q = make.input(3, heads * spec.head_size, {-2, 2});
    const Matrix keys = make.input(3 * spec.capacity, key_heads * spec.head_size, {-2, 2});
    const Matrix values = make.input(keys.rows, keys.columns);
    const auto capacity = static_cast<int32_t>(spec.capacity);
    const std::span<int32_t> places = make.indices(3, 0, 1);
    std::ranges::copy(std::array{2 * capacity, capacity - 1, capacity + capacity / 2}, places.begin());
    const Matrix y = make.output(3, q.columns);
    kernels.attention_to_cache(q, keys, values, places, y, spec.cap > 0 ? Matrix() : make.output(fp32, 3, heads), spec);
  };
  cases.push_back({fmt::format("attention to a cache of {} tokens, {}/{} heads of {}", spec.capacity, heads, key_heads,
                               spec.head_size),
                   size_by_tokens(spec.capacity), run, true});
}

void add_attention(Cases& cases, int64_t heads, int64_t key_heads, const AttentionSpec& spec) {
  const int64_t tokens = spec.sample_edges.back();
  const auto run = [=](Kernels& kernels, Operands& make, bool backward, bool direct) {
    make.mark_as_attention();
    const Bytes workspace = make.workspace(workspace_bytes(heads, key_heads, make.type(), spec));
    const Matrix q = make.input(tokens, heads * spec.head_size, {-2, 2});
    const Matrix k = make.input(tokens, key_heads * spec.head_size, {-2, 2});
    const Matrix v = make.input(tokens, k.columns);
    const Matrix log_sums = make.output(fp32, tokens, heads);
    // The backward pass reads y, and autograd doesn't, so its rounding is kept out of the comparison.
    // A GPU then has to copy all its operands. A real step has y in their type, and takes the direct path.
    const Matrix y = make.output(backward && !direct ? fp32 : make.type(), tokens, q.columns);
    if (direct) make.allow_for_rounded_inputs();
    (backward ? reference_kernels() : kernels).attention(q, k, v, y, log_sums, workspace, spec);
    if (!backward) return;
    const Matrix dy = make.input(tokens, q.columns);
    const Matrix dq = make.output(tokens, q.columns);
    const Matrix dk = make.output(tokens, k.columns);
    kernels.attention_backward(q, k, v, y, log_sums, dy, dq, dk, make.output(tokens, k.columns), workspace, spec);
  };
  const auto add = [&](std::string_view name, bool backward, bool direct) {
    cases.push_back({fmt::format("{} of {} tokens, {}/{} heads of {}", name, tokens, heads, key_heads, spec.head_size),
                     size_by_tokens(tokens),
                     [=](Kernels& kernels, Operands& make) { run(kernels, make, backward, direct); }});
  };
  add("attention", false, false);
  add("attention_backward", true, false);
  if (spec.head_size % 64 == 0) add("attention_backward in one type", true, true);
}

void add_losses(Cases& cases) {
  const auto loss = [](Kernels& kernels, Operands& make, Shape shape) {
    const auto [rows, columns] = shape;
    const auto targets = make.indices(rows, 0, static_cast<int32_t>(columns));
    const Matrix logits = make.input(rows, columns, {95, 110});  // whose exponentials overflow
    // Some rows are predicted rightly. In others the target ties with the first column, which wins.
    for (int64_t row = 1; row < rows; row += 3) {
      set(logits, row, targets[row], 111);
      if (row % 2 == 0) set(logits, row, 0, 111);
    }
    const Matrix d_logits = make.output(rows, columns);
    kernels.cross_entropy(logits, targets, {}, d_logits, {}, make.totals(2), {0.37F});
    kernels.cross_entropy(logits, targets, {}, {}, {}, make.totals(2), {1});
    const Matrix in_place = make.input(fp32, rows, columns, {-9, 9});
    kernels.cross_entropy(in_place, targets, {}, in_place, {}, make.totals(2), {1024});
    const Matrix weighted = make.input(fp32, rows, columns, {-9, 9});
    const auto weights = make.floats(rows);
    const auto losses = make.floats(rows);
    kernels.cross_entropy(weighted, targets, weights, weighted, losses, make.totals(2), {3});
    // As in a real step, the logits are fp32 and their gradient needn't be.
    kernels.cross_entropy(make.input(fp32, rows, columns, {-9, 9}), targets, {}, make.output(rows, columns), {},
                          make.totals(2), {1});
  };
  for_shapes(cases, "capped cross_entropy", [](Kernels& kernels, Operands& make, Shape shape) {
    const auto [rows, columns] = shape;
    const auto targets = make.indices(rows, 0, static_cast<int32_t>(columns));
    const Matrix logits = make.input(fp32, rows, columns, {-4, 4});
    kernels.cross_entropy(logits, targets, {}, make.output(rows, columns), {}, make.totals(2), {3, 2});
  });
  for_shapes(cases, "cross_entropy", loss);
  add_shape(cases, "cross_entropy", loss, {9, 128256}, Size::real);
  for_shapes(cases, "sum_squares", [](Kernels& kernels, Operands& make, Shape shape) {
    const Matrix x = make.input(shape.rows, shape.columns);
    kernels.sum_squares(x, make.totals(1));
    const Matrix flat = make.input(1, shape.rows * shape.columns);
    kernels.sum_squares(flat, make.totals(1));
  });
}

void add_optimizers(Cases& cases) {
  // Every term is large enough to be missed if it were left out.
  static constexpr AdamWSpec adam{0.5F, 0.9F, 0.8F, 0.95F, 0.3F, 1.7F, 0.01F, 0.2F, 0.05F};
  for_shapes(cases, "adamw", [](Kernels& kernels, Operands& make, Shape shape) {
    const int64_t count = shape.rows * shape.columns;
    const auto gradient = make.floats(count);
    const auto weights = make.floats(count);
    const auto first = make.floats(count);
    const auto second = make.floats(count, {0, 1});
    kernels.adamw(gradient, weights, first, second, {}, adam);
    kernels.adamw(gradient, weights, first, second, make.output(1, count), adam);
  });
  for_shapes(cases, "adamw_8bit", [](Kernels& kernels, Operands& make, Shape shape) {
    const int64_t count = shape.rows * shape.columns;
    const auto gradient = make.floats(count);
    const auto weights = make.floats(count);
    const auto first = make.codes(count);
    const auto second = make.codes(count);
    const auto first_scales = make.floats(divide_up(count, moment_block_elements), {0, 1});
    const auto second_scales = make.floats(std::ssize(first_scales), {0, 1});
    if (first_scales.size() > 1) first_scales[0] = second_scales[0] = 0;  // as before the first step
    kernels.adamw_8bit(gradient, weights, first, first_scales, second, second_scales, make.output(1, count), adam);
  });
  // These are small, since in many weights one would be at a tie between two levels. The second step reads the codes.
  for (const int64_t count : {3, 128, 391})
    add_shape(
        cases, "adamw_4bit",
        [](Kernels& kernels, Operands& make, Shape shape) {
          const auto gradient = make.floats(shape.columns);
          const auto weights = make.floats(shape.columns);
          const auto first = make.codes(divide_up(shape.columns, 2));
          const auto second = make.codes(std::ssize(first));
          const auto first_scales = make.floats(divide_up(shape.columns, nibbles::block_elements), {0, 1});
          const auto second_scales = make.floats(std::ssize(first_scales), {0, 1});
          for (const Matrix copy : {Matrix(), make.output(1, shape.columns)})
            kernels.adamw_4bit(gradient, weights, first, first_scales, second, second_scales, copy, adam);
        },
        {1, count}, Size::small);
  for_shapes(cases, "adafactor", [](Kernels& kernels, Operands& make, Shape shape) {
    // The run starts within the second row, and ends within a later one. In rows of whole vectors it starts between
    // two, as a real run does.
    const FactoredSpec spec{shape.columns + (shape.columns % 8 == 0 ? 8 : 2), shape.rows + 2, shape.columns, 0.5F};
    const auto gradient = make.floats(shape.rows * shape.columns);
    const auto factors = make.floats(spec.rows + spec.columns, {0.5F, 2});
    const auto weights = make.floats(std::ssize(gradient));
    kernels.factored_sums(gradient, make.floats(std::ssize(factors), {0, 1}), spec);
    kernels.factored_norm(gradient, factors, make.totals(1), spec);
    kernels.factored_update(gradient, factors, weights, {}, spec, 0.9F, 0.3F);
    kernels.factored_update(gradient, factors, weights, make.output(1, std::ssize(weights)), spec, 1, 0.1F);
  });
}

}  // namespace

std::vector<Case> kernel_cases() {
  constexpr auto block = static_cast<int32_t>(cpu_attention_block);
  Cases cases = mixing_cases();
  add_moves(cases);
  add_products(cases);
  add_norms(cases, "rms norm", NormKind::rms);
  add_norms(cases, "layer norm", NormKind::layer);
  add_norm_by_head(cases, {19, 10}, Size::small);
  add_norm_by_head(cases, {5, 64}, Size::small);
  add_norm_by_head(cases, {1400, 256}, Size::real);
  add_shape(cases, "capped softmax", capped_softmax, {7, 12}, Size::small);
  add_shape(cases, "capped softmax", capped_softmax, {8, 64}, Size::small);
  add_shape(cases, "capped softmax", capped_softmax, {64, 8192}, Size::real);
  add_rotations(cases);
  add_activations(cases, "swiglu", Activation::swiglu);
  add_activations(cases, "geglu", Activation::geglu);
  add_activations(cases, "gelu", Activation::gelu_tanh);
  add_activations(cases, "exact gelu", Activation::gelu_erf);
  const size_t usual = cases.size();
  add_activations(cases, "silu", Activation::silu);
  add_activations(cases, "sigmoid gate", Activation::sigmoid_gate);
  for (Case& test : std::span(cases).subspan(usual)) test.is_for_mixing = true;
  add_dropout(cases);
  add_attention(cases, 1, 1, {4, {0, 1, 4}});
  add_attention(cases, 6, 2, {10, {0, 5, 6, 6, 27}});
  add_attention(cases, 2, 2, {64, {0, block, block + 1}});
  add_attention(cases, 3, 1, {18, {0, 1, 2 * block + 4, 2 * block + 40}});
  add_attention(cases, 4, 2, {128, {0, 9, 12, 31}, 7});
  add_attention(cases, 2, 1, {16, {0, 2 * block + 9, 2 * block + 14}, block - 28});
  add_attention(cases, 1, 1, {208, {0, 3, block}});
  add_attention(cases, 2, 2, {256, {0, 3, block}});
  add_attention(cases, 4, 1, {128, {0, 70, 70 + long_sample_tokens, 70 + 2 * long_sample_tokens, 1200}});
  add_cached_attention(cases, 2, 1, {10, 9, 9, 0.3F});
  add_cached_attention(cases, 2, 2, {64, 40, 35, 0.125F, 2});
  add_cached_attention(cases, 1, 1, {512, 7, 7, 0.04F});
  add_cached_attention(cases, 8, 2, {128, 1500, 1500, 0.09F});
  add_losses(cases);
  add_optimizers(cases);
  return cases;
}

}  // namespace ballast::doctor
