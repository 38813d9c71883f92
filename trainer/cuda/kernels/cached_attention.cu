// Attention to a cache of keys and values, for generation. LibTorch's fused operators can't cap the scores, and want
// the samples end to end, which those of a cache are not.
//
// A block works on one head of one token. Each lane holds one pack of the head, and the block's teams take the keys in
// turn. Each team keeps a running softmax, and the first team merges them all at the end.
#include <limits>

#include "trainer/cuda/kernels/launch.cuh"
#include "trainer/cuda/kernels/own_kernels.h"
#include "trainer/kernels/scalar_math.h"

namespace ballast::cuda {
namespace {

// The softmax over some keys. Its weights are exp(score - largest), and aren't yet divided by their sum.
struct RunningSoftmax {
  BALLAST_DEVICE void merge(const RunningSoftmax& other) {
    const float top = fmaxf(largest, other.largest);
    const float own_factor = expf(largest - top);
    const float other_factor = expf(other.largest - top);
    largest = top;
    sum = sum * own_factor + other.sum * other_factor;
    repeat<half_pack>([&](int i) { weighted[i] = weighted[i] * own_factor + other.weighted[i] * other_factor; });
  }

  float largest;
  float sum;
  Pack<half_pack> weighted;  // this lane's part of the weighted sum of the values
};

struct AttendToCache {
  AnyRows q, keys, values, y;
  scalar::Floats log_sums;
  const int32_t* places;
  int64_t heads, group;
  CacheSpec spec;
  bool aligned, has_log_sums;

  BALLAST_DEVICE static int64_t column() { return int64_t{Team::lane()} * half_pack; }
  BALLAST_DEVICE bool has_whole_pack() const { return aligned && column() + half_pack <= spec.head_size; }

  // Beyond the head's end, the pack holds zeros.
  BALLAST_DEVICE Pack<half_pack> load(AnyRows from, int64_t row, int64_t head) const {
    const Whole<half_pack> own{head * spec.head_size + column()};
    if (has_whole_pack()) return from.load(row, own);
    return pack_of(
        own, [&](int i) { return column() + i < spec.head_size ? from.load(row, Single{own.first + i})[0] : 0.0F; });
  }

  BALLAST_DEVICE void store(int64_t row, int64_t head, const RunningSoftmax& all) const {
    const Whole<half_pack> own{head * spec.head_size + column()};
    const auto outputs = pack_of(own, [&](int i) { return all.weighted[i] / all.sum; });
    if (has_whole_pack()) {
      y.store(row, own, outputs);
    } else {
      repeat<half_pack>([&](int i) {
        if (column() + i < spec.head_size) y.store(row, Single{own.first + i}, Pack<1>{outputs[i]});
      });
    }
    if (has_log_sums && Team::lane() == 0) log_sums[row][head] = all.largest + logf(all.sum);
  }

  BALLAST_DEVICE void operator()(Team /*team*/) const {
    const int64_t row = blockIdx.x / heads;
    const int64_t head = blockIdx.x % heads;
    const int64_t last = places[row];
    const auto query = load(q, row, head);
    RunningSoftmax own{std::numeric_limits<float>::lowest(), 0, {}};
    // All teams make the same number of sums, so one that has run out of keys reads the last again, and drops it.
#pragma unroll 1
    for (int64_t first = spec.first_seen(last); first <= last; first += blockDim.y) {
      const bool has_key = first + threadIdx.y <= last;
      const int64_t place = has_key ? first + threadIdx.y : last;
      const auto key = load(keys, place, head / group);
      const auto value = load(values, place, head / group);
      const float score =
          spec.scale * Team::sum(sum_over(Whole<half_pack>{}, [&](int i) { return query[i] * key[i]; }));
      if (has_key) own.merge({spec.cap > 0 ? spec.cap * tanhf(score / spec.cap) : score, 1, value});
    }
    __shared__ std::array<RunningSoftmax, block_lanes> of_lanes;
    of_lanes[threadIdx.y * blockDim.x + threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.y > 0) return;
#pragma unroll 1
    for (unsigned team = 1; team < blockDim.y; ++team) own.merge(of_lanes[team * blockDim.x + threadIdx.x]);
    store(row, head, own);
  }
};

}  // namespace

void OwnKernels::attention_to_cache(ConstMatrix q, ConstMatrix keys, ConstMatrix values, Indices places, Matrix y,
                                    Matrix log_sums, const CacheSpec& spec) {
  if (spec.head_size > block_lanes * half_pack) throw std::logic_error("a head is too large for attention to a cache");
  const dim3 block = block_with(divide_up(spec.head_size, half_pack));
  const int64_t heads = q.columns / spec.head_size;
  const bool aligned = Extent::of(q, keys, values, y).aligned && spec.head_size % half_pack == 0;
  by_teams(stream_, q.rows * heads * block.y, block,
           AttendToCache{AnyRows::of(q), AnyRows::of(keys), AnyRows::of(values), AnyRows::of(y),
                         scalar::Floats::of(log_sums), places.data(), heads, q.columns / keys.columns, spec, aligned,
                         !log_sums.empty()});
}

}  // namespace ballast::cuda
