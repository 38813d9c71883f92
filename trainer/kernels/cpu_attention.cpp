// Attention on the CPU, for one sample and one key head at a time. Queries go in blocks, so the scores take memory in
// proportion to a sample's length and not to its square, and those above the diagonal are mostly never computed.
#include <cmath>

#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/float_rows.h"
#include "trainer/kernels/gemm.h"
#include "trainer/plan/limits.h"

namespace ballast {
namespace {

constexpr int64_t block = cpu_attention_block;

// A dense fp32 matrix that a thread reuses.
class Tile {
 public:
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

struct Task {
  int64_t start;  // the sample's first token
  int64_t length;
  int64_t key_head;
  int64_t first_head;  // of the queries
  int64_t end_head;
  int64_t head_size;
  int64_t window;

  int64_t first_key(int64_t token) const { return std::max<int64_t>(0, token + 1 - window); }

  template <typename View>
  View keys_of(View matrix) const {
    return matrix.part(start, length, key_head * head_size, head_size);
  }
  template <typename View>
  View block_of(View matrix, int64_t head, int64_t first) const {
    return matrix.part(start + first, std::min(block, length - first), head * head_size, head_size);
  }
};

// A task has `heads` query heads, which share a key head.
void for_tasks(ConstMatrix q, ConstMatrix k, const AttentionSpec& spec, int64_t heads,
               const std::function<void(const Task&, Tiles&)>& work) {
  const int64_t samples = std::ssize(spec.sample_edges) - 1;
  // By head first, so that each thread gets long samples and short ones.
  aten::parallel_for(q.columns / spec.head_size / heads * samples, 1, [&](int64_t begin, int64_t end) {
    thread_local Tiles tiles;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t start = spec.sample_edges[index % samples];
      const int64_t length = spec.sample_edges[index % samples + 1] - start;
      const int64_t head = index / samples * heads;
      work({start, length, head * k.columns / q.columns, head, head + heads, spec.head_size,
            spec.window.value_or(length)},
           tiles);
    }
  });
}

}  // namespace

void CpuKernels::attention(ConstMatrix q, ConstMatrix k, ConstMatrix v, Matrix y, Matrix log_sums, Bytes /*workspace*/,
                           const AttentionSpec& spec) {
  for_tasks(q, k, spec, 1, [&](const Task& task, Tiles& tiles) {
    tiles.keys.load(task.keys_of(k));
    tiles.values.load(task.keys_of(v));
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      for (int64_t first = 0; first < task.length; first += block) {
        const int64_t end = std::min(first + block, task.length);
        const int64_t seen = task.first_key(first);
        tiles.queries.load(task.block_of(q, head, first));
        tiles.scores.set_product(tiles.queries.whole(), tiles.keys.rows(seen, end),
                                 {.transpose_b = true, .scale = spec.scale});
        for (int64_t token = first; token < end; ++token) {
          const int64_t count = token + 1 - task.first_key(token);
          float* scores = tiles.scores.zero_outside(token - first, task.first_key(token) - seen, count);
          const float largest = vector::max(scores, count);
          const float sum = vector::exponentiate(scores, largest, scores, count);
          vector::affine(scores, 1 / sum, 0, scores, count);
          *reinterpret_cast<float*>(log_sums.at(task.start + token, head)) = largest + std::log(sum);
        }
        gemm(tiles.scores.whole(), tiles.values.rows(seen, end), task.block_of(y, head, first), {});
      }
    }
  });
}

void CpuKernels::attention_backward(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix y, ConstMatrix log_sums,
                                    ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Bytes /*workspace*/,
                                    const AttentionSpec& spec) {
  // One task adds up all of a key head's gradient, so the order doesn't depend on the threads.
  for_tasks(q, k, spec, q.columns / k.columns, [&](const Task& task, Tiles& tiles) {
    tiles.keys.load(task.keys_of(k));
    tiles.values.load(task.keys_of(v));
    tiles.d_keys.zero(task.length, task.head_size);
    tiles.d_values.zero(task.length, task.head_size);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      for (int64_t first = 0; first < task.length; first += block) {
        const int64_t end = std::min(first + block, task.length);
        const int64_t seen = task.first_key(first);
        tiles.queries.load(task.block_of(q, head, first));
        tiles.outputs.load(task.block_of(y, head, first));
        tiles.d_outputs.load(task.block_of(dy, head, first));
        tiles.scores.set_product(tiles.queries.whole(), tiles.keys.rows(seen, end),
                                 {.transpose_b = true, .scale = spec.scale});
        tiles.d_scores.set_product(tiles.d_outputs.whole(), tiles.values.rows(seen, end), {.transpose_b = true});
        for (int64_t token = first; token < end; ++token) {
          const int64_t row = token - first;
          const int64_t count = token + 1 - task.first_key(token);
          float* weights = tiles.scores.zero_outside(row, task.first_key(token) - seen, count);
          float* d_scores = tiles.d_scores.zero_outside(row, task.first_key(token) - seen, count);
          const float log_sum = *reinterpret_cast<const float*>(log_sums.at(task.start + token, head));
          const float expected = vector::dot(tiles.outputs.row(row), tiles.d_outputs.row(row), task.head_size);
          vector::exponentiate(weights, log_sum, weights, count);
          vector::affine(d_scores, 1, -expected, d_scores, count);
          vector::multiply(d_scores, weights, d_scores, count);
        }
        tiles.d_values.add_transposed_product(seen, tiles.scores.whole(), tiles.d_outputs.whole(), 1);
        tiles.d_keys.add_transposed_product(seen, tiles.d_scores.whole(), tiles.queries.whole(), spec.scale);
        gemm(tiles.d_scores.whole(), tiles.keys.rows(seen, end), task.block_of(dq, head, first), {.scale = spec.scale});
      }
    }
    tiles.d_keys.store(task.keys_of(dk));
    tiles.d_values.store(task.keys_of(dv));
  });
}

}  // namespace ballast
