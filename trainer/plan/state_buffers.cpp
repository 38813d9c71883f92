// The buffers for a rank's weights, gradients and optimizer state, wherever each unit keeps them.
#include <algorithm>

#include "trainer/plan/buffers.h"
#include "trainer/plan/moments.h"

namespace ballast {
namespace {

constexpr int64_t float_bytes = sizeof(float);

// The embedding and the head share a slot. Blocks alternate between two, so that one fills while the other is used.
// Groups of experts have two more, as their block is in use beside them.
std::vector<int> assign_slots(const Parameters& parameters, bool one_each) {
  std::vector<int> slots;
  int blocks = 0;
  int groups = 0;
  for (int unit = 0; unit < std::ssize(parameters.units); ++unit) {
    int shared = 0;
    if (parameters.is_block(unit)) shared = parameters.units[unit].is_group ? 3 + groups++ % 2 : 1 + blocks++ % 2;
    slots.push_back(one_each ? unit : shared);
  }
  return slots;
}

// Lays each unit's segments end to end in its slot, which is as large as its largest unit.
template <typename Size>
void add_slots(BufferList& list, std::string_view name, const Parameters& parameters, const std::vector<int>& slots,
               std::vector<SegmentBuffers>& segments, Buffer SegmentBuffers::* member, const Size& size_of_segment) {
  std::vector<int64_t> sizes(slots.size());
  for (size_t unit = 0; unit < slots.size(); ++unit) {
    int64_t used = 0;
    for (const int index : parameters.units[unit].segments) {
      segments[index].*member = {Place::device, used, size_of_segment(parameters.segments[index], segments[index])};
      used += (segments[index].*member).stride();
    }
    sizes[slots[unit]] = std::max(sizes[slots[unit]], used);
  }
  std::vector<int64_t> offsets(sizes.size());
  std::ranges::transform(sizes, offsets.begin(),
                         [&](int64_t size) { return list.add(name, Place::device, size).offset; });
  for (size_t index = 0; index < segments.size(); ++index)
    (segments[index].*member).offset += offsets[slots[parameters.segments[index].unit]];
}

// The sizes of the optimizer's arrays for this many weights, in the order of SegmentBuffers::optimizer_arrays.
std::array<int64_t, 6> optimizer_bytes(const Job& job, int64_t elements) {
  const int64_t floats = elements * float_bytes;
  if (job.config.optimizer.kind == OptimizerConfig::Kind::adamw) return {floats, floats, floats, floats};
  if (job.config.optimizer.kind == OptimizerConfig::Kind::adafactor) return {floats, floats};
  const auto [codes_per_byte, block] = moment_coding(job.config.optimizer.kind).value();
  return {floats, floats, elements / codes_per_byte, elements / codes_per_byte, floats / block, floats / block};
}

SegmentBuffers add_own_range(BufferList& list, const Job& job, const Settings& settings, const Segment& segment,
                             int64_t elements) {
  const int64_t turn = std::ssize(job.parameters.units) - 1 - segment.unit;
  const Place weights_place = place_of(settings.offload_parameters, turn);
  SegmentBuffers own;
  own.weights = list.add(segment.trainable ? "trainable weights" : "frozen weights", weights_place,
                         segment.format.bytes_of(elements));
  if (!segment.trainable) return own;

  // Only the gradients are copied to and from the device, so the rest needn't be pinned.
  const Place gradient_place = place_of(settings.offload_optimizer, turn);
  const Place state_place = gradient_place == Place::pinned ? Place::host : gradient_place;
  const auto [gradient, masters, first, second, first_scales, second_scales] = optimizer_bytes(job, elements);
  const bool is_master = segment.format.is(NumberType::fp32) && weights_place == gradient_place;
  own.masters = is_master ? own.weights : list.add("master weights", state_place, masters);
  own.gradient = list.add("gradients", gradient_place, gradient);
  own.first_moment = list.add("optimizer state", state_place, first);
  own.second_moment = list.add("optimizer state", state_place, second);
  own.first_scales = list.add("optimizer state", state_place, first_scales);
  own.second_scales = list.add("optimizer state", state_place, second_scales);
  return own;
}

void add_optimizer_sides(BufferList& list, const Job& job, StateBuffers& state) {
  int64_t tensors = 0;
  int64_t factors = 0;
  std::array<std::optional<int64_t>, 2> largest_updates;  // on the device and on the host, if it works there
  std::array<int64_t, 2> crossings{};
  for (size_t index = 0; index < state.segments.size(); ++index) {
    const Segment& segment = job.parameters.segments[index];
    const SegmentBuffers& it = state.segments[index];
    if (!segment.trainable) continue;
    tensors += std::ssize(segment.tensors);
    for (const Tensor& tensor : segment.tensors) factors += tensor.rows() + tensor.columns();
    const size_t side = it.updates_on_host() ? 1 : 0;
    crossings[side] += it.updates_cross_bus() ? 1 : 0;
    std::optional<int64_t>& largest = largest_updates[side];
    largest = std::max(largest.value_or(0), it.updates_cross_bus() ? it.weights.bytes : 0);
  }
  if (job.config.optimizer.kind != OptimizerConfig::Kind::adafactor) factors = 0;
  const auto add_side = [&](Place place, size_t side) -> OptimizerSide {
    if (!largest_updates[side]) return {};
    // One update crosses the bus while the next is computed, if there is a next.
    return {list.add("updates in transit", place, *largest_updates[side], crossings[side] > 1 ? 2 : 1),
            list.add("optimizer state", place, tensors * int64_t{sizeof(double)}),
            list.add("optimizer state", place, factors * float_bytes)};
  };
  state.on_device = add_side(Place::device, 0);
  state.on_host = add_side(Place::pinned, 1);
  state.factor_sums = list.add("optimizer state", Place::host, factors * float_bytes);
  state.factor_statistics = list.add("optimizer state", Place::host, factors * float_bytes);
}

void add_disk_windows(BufferList& list, const Job& job, StateBuffers& state) {
  const auto bytes_on_disk = [](const Buffer& buffer) { return buffer.place == Place::disk ? buffer.bytes : 0; };
  std::vector<int64_t> weights;
  int64_t gradient = 0;
  for (const Unit& unit : job.parameters.units) {
    weights.resize(std::max(weights.size(), unit.segments.size()));
    for (size_t at = 0; at < unit.segments.size(); ++at) {
      weights[at] = std::max(weights[at], bytes_on_disk(state.segments[unit.segments[at]].weights));
      gradient = std::max(gradient, bytes_on_disk(state.segments[unit.segments[at]].gradient));
    }
  }
  const auto add_pair = [&](int64_t bytes) { return list.add_pages("windows on the disk", bytes, 2); };
  for (const int64_t bytes : weights) state.weight_windows.push_back(add_pair(bytes));
  state.gradient_windows = add_pair(gradient);

  // A chunk of each array, even of the scales, starts on a page. The disk works on one chunk while the host updates
  // another, so a shard should have several.
  constexpr int64_t least_chunk = page_bytes / float_bytes * moment_block_elements;
  const int64_t elements = gradient / float_bytes;
  state.chunk_elements = std::min({elements, round_up(elements / 8, least_chunk), 16 * least_chunk});
  std::ranges::transform(optimizer_bytes(job, state.chunk_elements), state.optimizer_windows.begin(), add_pair);
}

}  // namespace

StateBuffers add_state(BufferList& list, const Job& job, const Settings& settings, const ShardGroups& groups) {
  const Parameters& parameters = job.parameters;
  StateBuffers state{.weight_slot = assign_slots(parameters, settings.keep_gathered),
                     .gradient_slot = assign_slots(parameters, false)};
  state.segments.reserve(parameters.segments.size());
  for (const Segment& segment : parameters.segments)
    state.segments.push_back(add_own_range(list, job, settings, segment, groups.of(segment).own_elements(segment)));
  state.own_device_bytes = list.total_bytes(Place::device);

  add_slots(list, "gathered weights", parameters, state.weight_slot, state.segments, &SegmentBuffers::gathered,
            [&](const Segment& segment, const SegmentBuffers& own) {
              const bool in_place = groups.of(segment).size() == 1 && own.weights.place == Place::device;
              return in_place ? 0 : segment.format.bytes_of(groups.of(segment).padded_elements(segment));
            });
  add_slots(list, "gradients being summed", parameters, state.gradient_slot, state.segments,
            &SegmentBuffers::whole_gradient, [&](const Segment& segment, const SegmentBuffers& own) {
              const bool in_place = groups.trainable.size() == 1 && !own.updates_on_host();
              return in_place || !segment.trainable ? 0 : groups.trainable.padded_elements(segment) * float_bytes;
            });
  add_optimizer_sides(list, job, state);
  add_disk_windows(list, job, state);
  return state;
}

int64_t StateBuffers::saved_bytes() const {
  int64_t bytes = factor_statistics.bytes;
  for (const SegmentBuffers& it : segments)
    for (const Buffer& buffer : {it.masters, it.first_moment, it.second_moment, it.first_scales, it.second_scales})
      bytes += buffer.bytes;
  return bytes;
}

}  // namespace ballast
