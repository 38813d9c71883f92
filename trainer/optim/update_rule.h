#pragma once

#include <memory>
#include <vector>

#include "checkpoint/manifest.h"
#include "trainer/shard/rank_state.h"

namespace ballast {

// The optimizer's arrays, for some consecutive weights of a shard. Those that it doesn't need are empty.
enum OptimizerArray : size_t { gradient_array, master_array, first_moment, second_moment, first_scales, second_scales };
struct OptimizerArrays {
  std::array<Bytes, 6> bytes;
  int64_t first = 0;  // the element of the shard's range that they start at
};

// The rank's part of one trainable tensor, which may be empty; or a part of that.
struct Piece {
  // Its part of an array that has a T for each `block` weights.
  template <typename T>
  std::span<T> of(OptimizerArray array, int64_t block = 1) const {
    return slice(as_span<T>(arrays.bytes[array]), (own.in_range - arrays.first) / block, divide_up(own.count, block));
  }
  std::span<const float> gradient() const { return of<float>(gradient_array); }
  std::span<float> masters() const { return of<float>(master_array); }

  const Shard& shard;
  const Tensor& tensor;
  int64_t number;  // among all the trainable tensors
  Overlap own;
  OptimizerArrays arrays;  // in the shard's own buffers, or in a window while they are read from a disk
};

using PieceWork = std::function<void(const Piece&)>;

// The elements of a checkpoint's array that the rank holds.
struct HeldArray {
  checkpoint::Array array;
  int64_t first;
  Bytes memory;
  bool replicated = false;  // all ranks hold the whole of it
};

struct Update {
  int64_t step;
  double learning_rate;
  double gradient_scale;  // unscales and clips
};

// An optimizer's arithmetic and state. Its work goes on the optimizer stream of each piece's shard.
class UpdateRule {
 public:
  virtual ~UpdateRule() = default;

  // Collective. Comes before the step's calls of `apply`. `for_gradients` calls its argument for pieces that cover all
  // of the rank's gradients, while those can be read.
  virtual void prepare(const std::function<void(const PieceWork&)>& /*for_gradients*/, const Update& /*update*/) {}
  // Whether each weight's update is the same whichever tensor it is in, so that one piece may span several.
  virtual bool joins_tensors() const { return false; }
  // Updates one piece. The weights are multiplied by `decay`, and `copy` also receives the new weights.
  virtual void apply(const Piece& piece, const Update& update, float decay, Matrix copy) = 0;
  virtual std::vector<HeldArray> state(const Piece& piece) const = 0;
};

std::unique_ptr<UpdateRule> make_adamw(RankState& rank);
std::unique_ptr<UpdateRule> make_adafactor(RankState& rank, std::span<const Piece> pieces);

}  // namespace ballast
