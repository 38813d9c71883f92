// Attention on the CPU, for one sample and one key head at a time. Queries go in blocks, so the scores take memory in
// proportion to a sample's length and not to its square, and those above the diagonal are mostly never computed.
#include <array>
#include <cmath>

#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/float_rows.h"
#include "trainer/kernels/gemm.h"
#include "trainer/plan/limits.h"

namespace ballast {
namespace {

// A dense fp32 matrix that a thread reuses.
class Tile {
 public:
  // The numbers stay, unless there are to be more than ever.
  float* resize(int64_t rows, int64_t columns) {
    rows_ = rows;
    columns_ = columns;
    if (std::ssize(values_) < rows * columns) values_ = std::vector<float>(static_cast<size_t>(rows * columns));
    return values_.data();
  }
  void zero(int64_t rows, int64_t columns) { std::fill_n(resize(rows, columns), rows * columns, 0.0F); }
  void load(ConstMatrix from) {
    resize(from.rows, from.columns);
    for (int64_t index = 0; index < rows_; ++index) vector::widen(from.at(index), from.type, row(index), columns_);
  }
  void store(Matrix to) {
    for (int64_t index = 0; index < rows_; ++index) vector::narrow(row(index), to.at(index), to.type, columns_);
  }

  float* row(int64_t index) { return values_.data() + index * columns_; }
  Matrix rows(int64_t first, int64_t end) { return matrix_of(row(first), end - first, columns_); }
  Matrix whole() { return rows(0, rows_); }
  // Returns the part of the row that is left.
  float* zero_outside(int64_t index, int64_t first, int64_t count) {
    std::fill_n(row(index), first, 0.0F);
    std::fill(row(index) + first + count, row(index + 1), 0.0F);
    return row(index) + first;
  }

  void set_product(ConstMatrix a, ConstMatrix b, Product product) {
    resize(a.rows, product.transpose_b ? b.rows : b.columns);
    gemm(a, b, whole(), product);
  }
  // Adds the product of a's transpose and b to the rows from `first`.
  void add_transposed_product(int64_t first, ConstMatrix a, ConstMatrix b, float scale) {
    gemm(a, b, rows(first, first + a.columns), {.transpose_a = true, .scale = scale, .write = Write::add});
  }

 private:
  std::vector<float> values_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
};

struct Tiles {
  Tile keys, values, d_keys, d_values;  // a whole sample's
  Tile queries, outputs, d_outputs;     // a block's
  Tile scores, d_scores;                // a block's rows, against the keys that any of them sees
};

// Some tokens of some query heads that share a key head. It has a row for each head of each token, so that a product
// has many rows, and yet few of its scores lie above the diagonal.
struct Block {
  int64_t start;  // the sample's first token
  int64_t first;  // this and `end` count from there
  int64_t end;
  int64_t first_head;
  int64_t heads;
  int64_t head_size;
  int64_t window;

  int64_t first_key(int64_t token) const { return std::max<int64_t>(0, token + 1 - window); }
  int64_t rows() const { return (end - first) * heads; }

  template <typename View>
  View of(View matrix) const {
    return matrix.part(start + first, end - first, first_head * head_size, heads * head_size);
  }
  void load(ConstMatrix matrix, Tile& tile) const {
    tile.load(of(matrix));
    tile.resize(rows(), head_size);
  }
  void store(Tile& tile, Matrix matrix) const {
    tile.resize(end - first, heads * head_size);
    tile.store(of(matrix));
  }

  // Calls work(row, its first score, their count, its log sum) for each row.
  template <typename View, typename Work>
  void for_rows(View log_sums, const Work& work) const {
    for (int64_t token = first, row = 0; token < end; ++token)
      for (int64_t head = first_head; head < first_head + heads; ++head, ++row)
        work(row, first_key(token) - first_key(first), token + 1 - first_key(token), log_sums.at(start + token, head));
  }
};

// One key head of one sample; or one of several `parts` of it, which take its blocks in turn.
struct Task {
  int64_t start;
  int64_t length;
  int64_t key_head;
  int64_t group;  // query heads for each key head
  int64_t part;
  int64_t parts;
  const AttentionSpec& spec;

  template <typename View>
  View keys_of(View matrix) const {
    return matrix.part(start, length, key_head * spec.head_size, spec.head_size);
  }

  template <typename Work>
  void for_blocks(const Work& work) const {
    constexpr int64_t whole_vectors = 16;
    int64_t heads = std::min(group, cpu_attention_block / whole_vectors);
    while (group % heads != 0) --heads;
    const int64_t tokens = std::min<int64_t>(128, cpu_attention_block / heads / whole_vectors * whole_vectors);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head += heads)
      for (int64_t first = part * tokens; first < length; first += parts * tokens)
        work(Block{start, first, std::min(first + tokens, length), head, heads, spec.head_size,
                   spec.window.value_or(length)});
  }
};

void for_tasks(ConstMatrix q, ConstMatrix k, ConstMatrix v, const AttentionSpec& spec, int64_t parts,
               const std::function<void(const Task&, Tiles&)>& work) {
  const int64_t samples = std::ssize(spec.sample_edges) - 1;
  // By head first, so that each thread gets long samples and short ones.
  aten::parallel_for(k.columns / spec.head_size * parts * samples, 1, [&](int64_t begin, int64_t end) {
    thread_local Tiles tiles;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t start = spec.sample_edges[index % samples];
      const int64_t length = spec.sample_edges[index % samples + 1] - start;
      const Task task{start, length, index / samples / parts, q.columns / k.columns, index / samples % parts,
                      parts, spec};
      tiles.keys.load(task.keys_of(k));
      tiles.values.load(task.keys_of(v));
      work(task, tiles);
    }
  });
}

}  // namespace

void CpuKernels::attention(ConstMatrix q, ConstMatrix k, ConstMatrix v, Matrix y, Matrix log_sums, Bytes /*workspace*/,
                           const AttentionSpec& spec) {
  const int64_t parts = std::min(aten::free_threads(), q.columns / k.columns);
  for_tasks(q, k, v, spec, parts, [&](const Task& task, Tiles& tiles) {
    task.for_blocks([&](const Block& block) {
      const int64_t seen = block.first_key(block.first);
      block.load(q, tiles.queries);
      tiles.scores.set_product(tiles.queries.whole(), tiles.keys.rows(seen, block.end),
                               {.transpose_b = true, .scale = spec.scale});
      std::array<float, cpu_attention_block> sums;
      block.for_rows(log_sums, [&](int64_t row, int64_t first, int64_t count, std::byte* log_sum) {
        float* scores = tiles.scores.zero_outside(row, first, count);
        const float largest = vector::max(scores, count);
        sums[row] = vector::exponentiate(scores, largest, scores, count);
        *reinterpret_cast<float*>(log_sum) = largest + std::log(sums[row]);
      });
      // The outputs are fewer to divide than the weights.
      Tile& outputs = tiles.outputs;
      outputs.set_product(tiles.scores.whole(), tiles.values.rows(seen, block.end), {});
      for (int64_t row = 0; row < block.rows(); ++row)
        vector::affine(outputs.row(row), 1 / sums[row], 0, outputs.row(row), spec.head_size);
      block.store(outputs, y);
    });
  });
}

void CpuKernels::attention_to_cache(ConstMatrix q, ConstMatrix keys, ConstMatrix values, Indices places, Matrix y,
                                    Matrix log_sums, const CacheSpec& spec) {
  const int64_t size = spec.head_size;
  const int64_t group = q.columns / keys.columns;
  aten::parallel_for(keys.columns / size * q.rows, 1, [&](int64_t begin, int64_t end) {
    thread_local Tiles tiles;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = index % q.rows;
      const int64_t key_head = index / q.rows;
      const int64_t first = spec.first_seen(places[row]);
      const int64_t count = places[row] + 1 - first;
      tiles.queries.load(q.part(row, 1, key_head * group * size, group * size));
      tiles.queries.resize(group, size);
      tiles.scores.set_product(tiles.queries.whole(), keys.part(first, count, key_head * size, size),
                               {.transpose_b = true, .scale = spec.scale});
      for (int64_t head = 0; head < group; ++head) {
        float* scores = tiles.scores.row(head);
        if (spec.cap > 0) vector::cap(scores, spec.cap, scores, count);
        const float largest = vector::max(scores, count);
        const float sum = vector::exponentiate(scores, largest, scores, count);
        vector::affine(scores, 1 / sum, 0, scores, count);
        if (!log_sums.empty())
          *reinterpret_cast<float*>(log_sums.at(row, key_head * group + head)) = largest + std::log(sum);
      }
      tiles.outputs.set_product(tiles.scores.whole(), values.part(first, count, key_head * size, size), {});
      tiles.outputs.resize(1, group * size);
      tiles.outputs.store(y.part(row, 1, key_head * group * size, group * size));
    }
  });
}

void CpuKernels::attention_backward(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix y, ConstMatrix log_sums,
                                    ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Bytes /*workspace*/,
                                    const AttentionSpec& spec) {
  // One task adds up all of a key head's gradient, so the order doesn't depend on the threads.
  for_tasks(q, k, v, spec, 1, [&](const Task& task, Tiles& tiles) {
    tiles.d_keys.zero(task.length, spec.head_size);
    tiles.d_values.zero(task.length, spec.head_size);
    task.for_blocks([&](const Block& block) {
      const int64_t seen = block.first_key(block.first);
      block.load(q, tiles.queries);
      block.load(y, tiles.outputs);
      block.load(dy, tiles.d_outputs);
      tiles.scores.set_product(tiles.queries.whole(), tiles.keys.rows(seen, block.end),
                               {.transpose_b = true, .scale = spec.scale});
      tiles.d_scores.set_product(tiles.d_outputs.whole(), tiles.values.rows(seen, block.end), {.transpose_b = true});
      block.for_rows(log_sums, [&](int64_t row, int64_t first, int64_t count, const std::byte* log_sum) {
        vector::softmax_backward(tiles.scores.zero_outside(row, first, count), *reinterpret_cast<const float*>(log_sum),
                                 tiles.d_scores.zero_outside(row, first, count),
                                 vector::dot(tiles.outputs.row(row), tiles.d_outputs.row(row), spec.head_size), count);
      });
      tiles.d_values.add_transposed_product(seen, tiles.scores.whole(), tiles.d_outputs.whole(), 1);
      tiles.d_keys.add_transposed_product(seen, tiles.d_scores.whole(), tiles.queries.whole(), spec.scale);
      tiles.outputs.set_product(tiles.d_scores.whole(), tiles.keys.rows(seen, block.end), {.scale = spec.scale});
      block.store(tiles.outputs, dq);
    });
    tiles.d_keys.store(task.keys_of(dk));
    tiles.d_values.store(task.keys_of(dv));
  });
}

}  // namespace ballast
