#include "trainer/shard/load.h"

#include <algorithm>
#include <cmath>

#include "io/activity.h"
#include "io/model/quantized.h"
#include "io/progress.h"
#include "trainer/kernels/vector_math.h"

namespace ballast {
namespace {

constexpr int64_t piece_elements = 16 * Nf4Block::elements;
constexpr float largest_fp16 = 65504;

class Loader {
 public:
  Loader(RankState& rank, const WeightSource& source) : rank_(rank), source_(source) {}

  void load(const Shard& shard) {
    const std::vector<float> offsets = nf4_offsets(shard);
    rank_.world.agree([&] {
      for_pieces(shard, [&](size_t tensor, int64_t at, std::span<const float> values) {
        if (needs_fp16_) check_fp16_range(shard.segment.tensors[tensor], values);
        store(shard, at, values, offsets[tensor]);
      });
    });
  }

 private:
  // Calls work(tensor's index, place in the shard, values).
  template <typename Work>
  void for_pieces(const Shard& shard, const Work& work) {
    for (size_t index = 0; index < shard.segment.tensors.size(); ++index) {
      const Tensor& tensor = shard.segment.tensors[index];
      const Overlap own = overlap(tensor, shard.range);
      for (int64_t done = 0; done < own.count; done += piece_elements) {
        const auto values = slice<float>(values_, 0, std::min(piece_elements, own.count - done));
        source_(tensor, own.in_tensor + done, values);
        work(index, own.in_range + done, values);
        ++activity.work;
      }
    }
  }

  // The offset is a mean over the whole tensor, so the ranks find it together before any can quantise.
  std::vector<float> nf4_offsets(const Shard& shard) {
    std::vector<float> offsets(shard.segment.tensors.size());
    if (shard.segment.format.quantization != Quantization::nf4) return offsets;
    std::vector<double> sums(offsets.size());
    rank_.world.agree([&] {
      if (rank_.groups.frozen.leader() != 0) return;
      for_pieces(shard, [&](size_t tensor, int64_t, std::span<const float> values) {
        sums[tensor] += sum_of_group_magnitudes(values);
      });
    });
    rank_.world.sum(sums);
    for (size_t index = 0; index < offsets.size(); ++index) {
      const int64_t groups = divide_up(shard.segment.tensors[index].elements(), Nf4Block::group);
      offsets[index] = static_cast<float>(sums[index] / static_cast<double>(groups));
    }
    return offsets;
  }

  void check_fp16_range(const Tensor& tensor, std::span<const float> values) const {
    const auto beyond = std::ranges::find_if(values, [](float value) { return std::abs(value) > largest_fp16; });
    if (beyond != values.end())
      throw InputError("{}: {} holds {}, which fp16 can't. Train it in fp32 (`bf16: false`), or in bf16 without V100s.",
                       rank_.job.config.base_model, tensor.name, *beyond);
  }

  void store(const Shard& shard, int64_t at, std::span<const float> values, float nf4_offset) {
    const Format format = shard.segment.format;
    const Bytes encoded = slice(std::as_writable_bytes(std::span(encoded_)), 0, format.bytes_of(std::ssize(values)));
    if (format.quantization == Quantization::nf4) {
      quantize(values, nf4_offset, as_span<Nf4Block>(encoded));
    } else if (format.quantization == Quantization::int8) {
      quantize(values, as_span<Int8Block>(encoded));
    } else {
      vector::narrow(values.data(), encoded.data(), format.type, std::ssize(values));
    }
    Memory& memory = rank_.memory;
    memory.write(encoded, slice(memory[shard.buffers.weights], format.bytes_of(at), std::ssize(encoded)));
    if (shard.segment.trainable && shard.buffers.masters != shard.buffers.weights)
      memory.write(std::as_bytes(values),
                   std::as_writable_bytes(slice(rank_.span_of<float>(shard.buffers.masters), at, std::ssize(values))));
  }

  RankState& rank_;
  const WeightSource& source_;
  bool needs_fp16_ = rank_.job.scales_loss() || rank_.job.storage_type == NumberType::fp16;
  std::vector<float> values_ = std::vector<float>(piece_elements);
  std::vector<float> encoded_ = std::vector<float>(piece_elements);
};

}  // namespace

void load_shards(RankState& rank, bool trainable, const WeightSource& source) {
  Loader loader(rank, source);
  Progress progress("Loading", Progress::Unit::count, std::ssize(rank.job.parameters.units));
  for (const Shard& shard : rank.shards) {
    if (shard.segment.trainable != trainable) continue;
    loader.load(shard);
    progress.update(shard.segment.unit + 1);
  }
}

}  // namespace ballast
