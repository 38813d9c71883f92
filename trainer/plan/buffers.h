// Every buffer of one rank, by its purpose. The planner builds these lists to add up a rank's memory, and the trainer
// then finds each buffer's place in them. A segment is a flat array of weights, of which each rank owns one range. A
// unit is what the ranks gather at once, such as a block, and a wave is the micro-batches that share one such gather.
#pragma once

#include <vector>

#include "trainer/plan/buffer_list.h"
#include "trainer/plan/row_group.h"
#include "trainer/plan/settings.h"
#include "trainer/plan/shares.h"

namespace ballast {

struct SegmentBuffers {
  // The optimizer's arrays, in the order of an OptimizerArrays.
  std::array<Buffer, 6> optimizer_arrays() const {
    return {gradient, masters, first_moment, second_moment, first_scales, second_scales};
  }
  bool updates_on_host() const { return gradient.place != Place::device; }
  // Whether new weights must pass between the device and the host, or a disk.
  bool updates_cross_bus() const { return updates_on_host() == (weights.place == Place::device); }

  // The rank's own range.
  Buffer weights;  // in the segment's format; the masters themselves where that is fp32 and they share a place
  Buffer masters, gradient;
  Buffer first_moment, second_moment, first_scales, second_scales;
  // The whole segment, in its unit's slot. None where the rank's own range is all of it, and on the device.
  Buffer gathered, whole_gradient;
};

// What the optimizer needs on the side of the bus where it works. A side that updates no unit has none of it.
struct OptimizerSide {
  Buffer updates;  // two, for new weights on their way to the other side
  Buffer squares;  // a double for each trainable tensor
  Buffer factors;  // Adafactor's
};

struct StateBuffers {
  int64_t saved_bytes() const;  // that a checkpoint holds of them

  std::vector<SegmentBuffers> segments;
  int64_t own_device_bytes = 0;  // what shrinks with the rank's share of the state
  // For each unit. Units of one slot take turns in the same memory.
  std::vector<int> weight_slot, gradient_slot;
  OptimizerSide on_device, on_host;
  Buffer factor_sums, factor_statistics;  // Adafactor's
  // Pairs of pinned windows, which state passes through on its way to or from a disk. The weights have a pair for each
  // place in a unit's list of segments. The optimizer's hold `chunk_elements` of each of its arrays.
  std::vector<Buffer> weight_windows;
  Buffer gradient_windows;
  std::array<Buffer, 6> optimizer_windows;
  int64_t chunk_elements = 0;
};

// The int32 arrays that describe a micro-batch. The sixth is for trained rows of the embedding.
inline int64_t token_arrays(const Job& job) { return job.parameters.parts.front().tensors.front().token_rows ? 6 : 5; }

struct ActivationBuffers {
  BufferSizes sizes;

  // One for each micro-batch of a wave.
  Buffer token_staging, token_data, hidden;
  Buffer label_losses, label_weights;  // for preference training
  std::vector<Buffer> carried;
  // One for each block and micro-batch: the first on a disk, the next on the host, and the rest on the device. Those
  // that are offloaded pass through two more on the device, and those on a disk through two windows too.
  std::array<Buffer, 3> block_inputs;
  Buffer passing_inputs, input_windows;
  // Where ranks share rows: all the tokens of the heads at hand, and this rank's tokens of every rank's heads.
  Buffer whole_heads, packed_heads;
  // The layers' own buffers, as a BufferLayout has them. What the blocks that aren't recomputed save lies block after
  // block, and within each, micro-batch after micro-batch. The recomputed blocks share theirs, as all parts do the
  // scratch.
  Buffer saved, recomputed, scratch;
  Buffer cached;  // in generation, what the blocks keep of the samples' earlier tokens, block after block
  Buffer attention_workspace, expanded_weights, totals;
  std::vector<Buffer> rotary_tables;
  // In fp32: each block's count of tokens for each expert; and with an auxiliary loss, Tokens::row_shares for the
  // batch.
  Buffer expert_loads, row_shares;
  Buffer members_shares;  // the row_shares of a micro-batch, from each rank of a group that shares rows
};

// At most this many arrays are saved: each trainable tensor's weights, two moments and their scales.
int64_t saved_arrays(const Job& job);

// The first of the model's attentions that cuDNN has a kernel for on this rank, if there is one.
const DeclaredAttention* cudnn_attention(const Job& job, int rank);

BufferLayout layout_of(const Job& job, const Settings& settings, size_t part, BufferSizes sizes);
constexpr bool is_recomputed(const Settings& settings, size_t part) {
  return part > 0 && static_cast<int64_t>(part) <= settings.recomputed_blocks;
}

// Attention over a shared row holds the queries, the outputs and the gradients of both, then the same for the keys and
// the values, and then the logarithms in fp32. These are their sizes.
std::array<int64_t, 9> whole_heads_bytes(const RowShare::Heads& heads, int64_t tokens, NumberType type);

StateBuffers add_state(BufferList& list, const Job& job, const Settings& settings, const ShardGroups& groups);

// All of a rank's memory.
struct RankBuffers {
  RankBuffers(const Job& job, const Settings& settings, int rank, const ShardGroups& groups, const RowShare& row_share,
              const Workload& workload);

  int64_t device_bytes() const { return list.total_bytes(Place::device); }
  int64_t host_bytes() const;  // with the device's, where that is host memory too

  BufferList list;
  StateBuffers state;
  ActivationBuffers activations;
  Buffer staging, network_staging, probe;
  Buffer save_staging, snapshot;  // none where all the state is in host memory
  bool device_is_host;
};

}  // namespace ballast
