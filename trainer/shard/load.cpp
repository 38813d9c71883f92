#include "trainer/shard/load.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <numeric>

#include "io/activity.h"
#include "io/progress.h"
#include "io/weights/quantized.h"
#include "trainer/kernels/aten.h"
#include "trainer/kernels/vector_math.h"

namespace ballast {
namespace {

constexpr int64_t piece_elements = 16 * Nf4Block::elements;
constexpr int64_t most_threads = 16;  // each takes 2 MiB
constexpr float largest_fp16 = 65504;

// For some frozen matrices, by name, the norm of each row.
using RowNorms = std::map<std::string, std::vector<float>>;

class Loader {
 public:
  Loader(RankState& rank, const WeightSource& source, RowNorms& norms) : rank_(rank), source_(source), norms_(norms) {}

  void load(const Shard& shard) {
    const std::vector<float> offsets = nf4_offsets(shard);
    std::vector<std::vector<double>> squares;
    squares.reserve(shard.segment.tensors.size());
    for (const Tensor& tensor : shard.segment.tensors)
      squares.emplace_back(norms_.contains(tensor.name) ? tensor.rows() : 0);
    rank_.world.agree([&] {
      for_rounds(shard, [&](const Round& round) {
        read(round, [&](int64_t first, std::span<float> values) {
          if (needs_fp16_) check_fp16_range(round.tensor, values);
          encode(shard.segment.format, first, values, offsets[round.index]);
          if (squares[round.index].empty() || rank_.groups.frozen.leader() != 0) return;
          decode(shard.segment.format, first, values);
          add_squares(values, round.own.in_tensor + first, round.tensor.columns(), squares[round.index]);
        });
        store(shard, round);
      });
    });
    for (size_t index = 0; index < squares.size(); ++index) {
      if (squares[index].empty()) continue;
      rank_.world.sum(squares[index]);
      std::ranges::transform(squares[index], std::back_inserter(norms_.at(shard.segment.tensors[index].name)),
                             [](double square) { return static_cast<float>(std::sqrt(square)); });
    }
  }

 private:
  // As much of a tensor as gives each thread one piece.
  struct Round {
    const Tensor& tensor;
    size_t index;  // of the tensor, in its segment
    Overlap own;
  };

  template <typename Work>
  void for_rounds(const Shard& shard, const Work& work) {
    for (size_t index = 0; index < shard.segment.tensors.size(); ++index) {
      const Tensor& tensor = shard.segment.tensors[index];
      const Overlap own = overlap(tensor, shard.range);
      for (int64_t done = 0; done < own.count; done += std::ssize(values_)) {
        work(Round{tensor,
                   index,
                   {.in_tensor = own.in_tensor + done,
                    .in_range = own.in_range + done,
                    .count = std::min(std::ssize(values_), own.count - done)}});
        ++activity.work;
      }
    }
  }

  // Each thread reads a piece, and calls work(its place in the round, its values).
  template <typename Work>
  void read(const Round& round, const Work& work) {
    aten::parallel_for(divide_up(round.own.count, piece_elements), 1, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin * piece_elements; first < end * piece_elements; first += piece_elements) {
        const auto values = slice<float>(values_, first, std::min(piece_elements, round.own.count - first));
        source_(round.tensor, round.own.in_tensor + first, values);
        work(first, values);
      }
    });
  }

  // The offset is a mean over the whole tensor, so the ranks find it together before any can quantise.
  std::vector<float> nf4_offsets(const Shard& shard) {
    std::vector<float> offsets(shard.segment.tensors.size());
    if (shard.segment.format.quantization != Quantization::nf4) return offsets;
    std::vector<double> sums(offsets.size());
    rank_.world.agree([&] {
      if (rank_.groups.frozen.leader() != 0) return;
      for_rounds(shard, [&](const Round& round) {
        // The pieces' sums are added in order, so that the number of threads can't change the offset.
        std::array<double, most_threads> parts{};
        read(round, [&](int64_t first, std::span<const float> values) {
          parts.at(first / piece_elements) = sum_of_group_magnitudes(values);
        });
        sums[round.index] = std::accumulate(parts.begin(), parts.end(), sums[round.index]);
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

  Bytes encoding_of(Format format, int64_t first, int64_t count) {
    return slice(std::as_writable_bytes(std::span(encoded_)), format.bytes_of(first), format.bytes_of(count));
  }

  void encode(Format format, int64_t first, std::span<const float> values, float nf4_offset) {
    const Bytes encoded = encoding_of(format, first, std::ssize(values));
    if (format.quantization == Quantization::nf4) {
      quantize(values, nf4_offset, as_span<Nf4Block>(encoded));
    } else if (format.quantization == Quantization::int8) {
      quantize(values, as_span<Int8Block>(encoded));
    } else {
      vector::narrow(values.data(), encoded.data(), format.type, std::ssize(values));
    }
  }

  void decode(Format format, int64_t first, std::span<float> values) {
    const ConstBytes encoded = encoding_of(format, first, std::ssize(values));
    if (format.quantization == Quantization::nf4) {
      dequantize(as_span<const Nf4Block>(encoded), values);
    } else if (format.quantization == Quantization::int8) {
      dequantize(as_span<const Int8Block>(encoded), values);
    } else {
      vector::widen(encoded.data(), format.type, values.data(), std::ssize(values));
    }
  }

  // `first` is the place of the values in their matrix.
  void add_squares(std::span<const float> values, int64_t first, int64_t columns, std::span<double> of_rows) {
    for (int64_t count = 0; !values.empty(); first += count, values = values.subspan(count)) {
      count = std::min(std::ssize(values), columns - first % columns);
      const double sum = std::transform_reduce(values.begin(), values.begin() + count, 0.0, std::plus(),
                                               [](double x) { return x * x; });
      const std::scoped_lock lock(adding_);
      of_rows[first / columns] += sum;
    }
  }

  void store(const Shard& shard, const Round& round) {
    const Format format = shard.segment.format;
    const int64_t at = round.own.in_range;
    const auto values = slice<float>(values_, 0, round.own.count);
    const Bytes encoded = encoding_of(format, 0, round.own.count);
    Memory& memory = rank_.memory;
    memory.write(encoded, slice(memory[shard.buffers.weights], format.bytes_of(at), std::ssize(encoded)));
    if (shard.segment.trainable && shard.buffers.masters != shard.buffers.weights)
      memory.write(std::as_bytes(values),
                   std::as_writable_bytes(slice(rank_.span_of<float>(shard.buffers.masters), at, std::ssize(values))));
  }

  RankState& rank_;
  const WeightSource& source_;
  RowNorms& norms_;
  std::mutex adding_;
  bool needs_fp16_ = rank_.job.scales_loss() || rank_.job.storage_type == NumberType::fp16;
  std::vector<float> values_ = std::vector<float>(std::min(aten::free_threads(), most_threads) * piece_elements);
  std::vector<float> encoded_ = std::vector<float>(values_.size());
};

void load(RankState& rank, bool trainable, const WeightSource& source, RowNorms& norms) {
  Loader loader(rank, source, norms);
  Progress progress("Loading", Progress::Unit::count, std::ssize(rank.job.parameters.units));
  for (const Shard& shard : rank.shards) {
    if (shard.segment.trainable != trainable) continue;
    loader.load(shard);
    progress.update(shard.segment.unit + 1);
  }
}

}  // namespace

void load_shards(RankState& rank, bool trainable, const WeightSource& source) {
  RowNorms none;
  load(rank, trainable, source, none);
}

void load_all_shards(RankState& rank, const WeightSource& source, bool is_new_adapter) {
  const auto is_measured = [&](const Tensor& tensor) {
    return is_new_adapter && tensor.role == Tensor::Role::magnitudes;
  };
  RowNorms norms;
  for (const Segment& segment : rank.job.parameters.segments)
    for (const Tensor& tensor : segment.tensors)
      if (is_measured(tensor)) norms.try_emplace(tensor.origin);
  load(rank, false, source, norms);
  load_shards(rank, true, [&](const Tensor& tensor, int64_t first, std::span<float> into) {
    if (!is_measured(tensor)) {
      source(tensor, first, into);
      return;
    }
    std::copy_n(norms.at(tensor.origin).begin() + first, into.size(), into.begin());
  });
}

}  // namespace ballast
