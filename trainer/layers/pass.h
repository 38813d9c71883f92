// All that a layer may touch while it runs: its own buffers, its weights and their gradients, the tokens and the
// kernels. It knows nothing of ranks, streams or the config, so a test can run it alone.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "trainer/kernels/kernels.h"
#include "trainer/layers/buffer_layout.h"

namespace ballast {

// In generation, says where the samples at hand keep what their later tokens will need. Each sample has a slot in every
// buffer that a layer has declared as `cached`.
struct CacheUse {
  std::vector<int64_t> slots;  // for each sample
  Indices places;              // for each token, its row in a cached buffer that has sequence_len rows for each slot
  bool continues = false;      // each sample brings one token, and its earlier ones are in the cache
};

// Samples end to end, with no padding. The arrays are in the device's memory. Where ranks share rows, these are one
// rank's slice of the tokens, but the samples' edges are those of the whole micro-batch.
struct Tokens {
  int64_t count() const { return std::ssize(ids); }

  Indices ids;
  Indices positions;                     // as rows of the rotary tables
  Indices dropout_keys;                  // one for each token of the global batch
  Indices labelled;                      // the tokens whose next one is trained
  Indices targets;                       // and those next ones
  Indices trained_rows;                  // for each token, its place among the embedding's trained rows, or -1
  std::vector<int32_t> sample_edges;     // from 0 to the number of tokens
  std::optional<uint64_t> dropout_seed;  // none in evaluation
  std::optional<CacheUse> cache;         // none but in generation
  std::vector<Matrix> carried;           // what passes from block to block beside the hidden states, by CarriedHandle
  // The edges of the batch's rows, counted from the first token here, so those of a shared row may lie outside. Any
  // tokens after the last row only fill a micro-batch that has fewer tokens than ranks to share it.
  std::vector<int32_t> row_edges;
  // For each of those rows, the sums of Kernels::route's `shares` over all the blocks. Empty with no auxiliary loss.
  Matrix row_shares;
  // In preference training, for each labelled token: its loss, and the weight that the objective then gives that.
  std::span<float> label_losses;
  std::span<const float> label_weights;
};

// What a training step tells a block's mixture of experts about the pass at hand.
struct MixtureTurn {
  int group = 0;  // which experts' weights are gathered, if the block has them in groups
  Matrix loads;   // the fp32 row that counts each expert's tokens. It is empty but in a step's first forward pass.
  // The auxiliary loss's weight, divided by the step's tokens and by the square of the number of mixtures.
  float balance = 0;
};

// A whole tensor, gathered on the device. One that the model doesn't have has no rows.
struct Weight {
  ConstMatrix values() const { return {bytes, type, rows, columns}; }  // unless it is quantised

  ConstBytes bytes;
  Quantization quantization = Quantization::none;
  NumberType type = NumberType::fp32;
  int64_t rows = 0;
  int64_t columns = 0;
  bool expands = false;      // it must be converted to the compute type before a product
  Matrix gradient;           // empty if it is frozen, or nothing is being trained
  Write write = Write::add;  // `replace` while a projection's gradient holds nothing yet
  uint64_t name_hash = 0;    // which gives an adapter its own dropout
};

// Some tokens' rows of a frozen embedding or head, which are trained in their place.
struct TokenRows {
  // Tokens with consecutive ids.
  struct Run {
    int64_t first_id, first_row, count;
  };

  // Writes the rows over those of the table, so that all else can use that as it is.
  void put_in_table(Kernels& kernels) const {
    for (const Run& run : runs)
      kernels.convert(rows.values().row_range(run.first_row, run.count), table.row_range(run.first_id, run.count));
  }

  Weight rows;
  Matrix table;
  std::span<const Run> runs;  // none if no row is trained
};

// A declared tensor, and its adapter if it has one.
struct Weights {
  Weight base, lora_a, lora_b;
  Weight magnitudes;  // DoRA's
  float lora_scale = 0;
  TokenRows tokens;
};

// A row for each token, with its heads side by side.
struct Heads {
  Matrix queries, keys, values;
};

// Takes the place of the attention kernels where ranks share rows. The operands have the rank's own tokens.
class SharedAttention {
 public:
  virtual ~SharedAttention() = default;

  virtual void forward(const Heads& heads, Matrix y, Matrix log_sums, const AttentionSpec& spec) = 0;
  virtual void backward(const Heads& heads, ConstMatrix y, ConstMatrix log_sums, ConstMatrix dy, const Heads& d_heads,
                        const AttentionSpec& spec) = 0;
};

// What is the same in all of a rank's passes.
struct Workplace {
  Kernels& kernels;
  std::function<void(Bytes)> zero;
  BufferSizes sizes;
  NumberType storage_type = NumberType::fp32;  // of the job's trainable weights
  float lora_dropout = 0;
  float noise_alpha = 0;  // NEFTune's
  Bytes expansion;        // room for any one of a block's matrices that expands, or for a run of experts
  Bytes attention_workspace;
  std::vector<ConstMatrix> rotary_tables;
  SharedAttention* shared_attention = nullptr;  // null if the rank has whole rows
};

// The same numbers as a dense matrix, in rows of another length.
inline Matrix reshaped(Matrix dense, int64_t columns) {
  return {dense.bytes(), dense.type, dense.rows * dense.columns / columns, columns};
}

// A layer's view of one part of the model (the embedding, a block or the head) at work on some tokens of a micro-batch.
class Pass {
 public:
  Pass(const Workplace& workplace, std::span<Weights> weights, std::span<const BoundBuffer> buffers,
       const Tokens& tokens, bool is_recomputed)
      : workplace_(&workplace),
        weights_(weights),
        buffers_(buffers),
        tokens_(&tokens),
        rows_(tokens.count()),
        is_recomputed_(is_recomputed) {}

  const Workplace& workplace() const { return *workplace_; }
  Kernels& kernels() const { return workplace_->kernels; }
  const Tokens& tokens() const { return *tokens_; }
  int64_t first_token() const { return first_; }
  Indices dropout_keys() const { return slice(tokens_->dropout_keys, first_, rows_); }

  Weights& weights(TensorHandle tensor) const { return weights_[tensor.index]; }
  // Both are empty for a tensor that was never declared.
  ConstMatrix values(TensorHandle tensor) const { return tensor ? weights(tensor).base.values() : ConstMatrix(); }
  Matrix gradient(TensorHandle tensor) const { return tensor ? weights(tensor).base.gradient : Matrix(); }

  // The buffer's rows for the tokens at hand.
  Matrix operator[](BufferHandle buffer) const {
    const BoundBuffer& bound = buffers_[buffer.index];
    return bound.matrix.row_range(bound.has_every_token ? first_ : 0, rows_);
  }
  Matrix operator[](CarriedHandle buffer) const { return tokens_->carried[buffer.index].row_range(first_, rows_); }
  Matrix whole(BufferHandle buffer) const { return buffers_[buffer.index].matrix; }
  // One sample's rows of a cached buffer.
  Matrix in_slot(BufferHandle buffer, int64_t slot) const {
    const int64_t rows = whole(buffer).rows / workplace_->sizes.cache_slots;
    return whole(buffer).row_range(slot * rows, rows);
  }

  // The same pass on some of its rows.
  Pass part(int64_t first, int64_t rows) const {
    Pass other = *this;
    other.first_ += first;
    other.rows_ = rows;
    return other;
  }

  // Whether the block shares its saved buffers with others, so that its backward pass must fill them again.
  bool is_recomputed() const { return is_recomputed_; }
  // Whether the layer that gets this pass must first fill its saved buffers again. It does so itself, as only it knows
  // how little of its forward pass that takes.
  bool is_stale() const { return is_stale_; }
  Pass stale(bool is_stale) const {
    Pass other = *this;
    other.is_stale_ = is_stale;
    return other;
  }

  const MixtureTurn& turn() const { return turn_; }
  Pass in_turn(const MixtureTurn& turn) const {
    Pass other = *this;
    other.turn_ = turn;
    return other;
  }

 private:
  const Workplace* workplace_;
  std::span<Weights> weights_;
  std::span<const BoundBuffer> buffers_;
  const Tokens* tokens_;
  int64_t first_ = 0;
  int64_t rows_;
  bool is_recomputed_;
  bool is_stale_ = false;
  MixtureTurn turn_;
};

}  // namespace ballast
