#include "bench/time_device.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "io/error.h"
#include "io/random.h"
#include "io/weights/quantized.h"
#include "trainer/device/gpus.h"
#include "trainer/device/memory.h"
#include "trainer/kernels/nibbles.h"
#include "trainer/kernels/vector_math.h"

namespace ballast {
namespace {

struct Shape {
  int64_t tokens, hidden, inner, head_size, key_width, vocabulary, pool_bytes;
};
constexpr Shape real_shape{4096, 4096, 14336, 128, 1024, 128256, int64_t{2} << 30};
constexpr Shape small_shape{256, 256, 896, 32, 64, 2048, int64_t{16} << 20};

std::optional<Gpu> first_gpu() {
  try {
    return visible_gpus().front();
  } catch (const InputError&) {
    return {};
  }
}

// Hands out operands from pools of random numbers, and counts the bytes that a kernel must move. Each operand follows
// the last, in a pool that is far larger than a GPU's cache, so that no call finds its operands there.
class Operands {
 public:
  Operands(Device& device, const Shape& shape, NumberType half_type)
      : half(half_type),
        device_(device),
        pools_(list_.add("pools", Place::device, shape.pool_bytes, pool_count)),
        workspace_(list_.add("attention", Place::device, device.kind() == DeviceKind::cuda ? shape.pool_bytes : 0)),
        indices_(list_.add("indices", Place::device, shape.tokens * int64_t{sizeof(int32_t)})),
        kept_(list_.add("routing", Place::device, 8 * indices_.bytes, 4)),
        memory_(device, list_, list_.add("staging", Place::pinned, staging_bytes)) {
    std::vector<int32_t> shuffled(shape.tokens);
    for (int64_t at = 0; at < shape.tokens; ++at) shuffled[at] = static_cast<int32_t>(at * 37 % shape.tokens);
    memory_.write(std::as_bytes(std::span(shuffled)), memory_[indices_]);
    std::ranges::sort(shuffled);
    memory_.write(std::as_bytes(std::span(shuffled)), std::as_writable_bytes(kept_indices(3, shape.tokens)));
  }

  // Kernels that work in place would leave zeros or infinities for the next. The floats are positive, as AdamW's
  // second moments must be.
  void refill() {
    std::vector<float> values(staging_bytes / 2);
    std::vector<std::byte> pattern(staging_bytes);
    for (size_t at = 0; at < values.size(); ++at) values[at] = uniform(0, at);
    fill(floats, std::as_bytes(std::span(values)).first(staging_bytes));
    for (float& value : values) value -= 0.5F;
    vector::narrow(values.data(), pattern.data(), half, staging_bytes / size_of(half));
    fill(halves, pattern);
    for (size_t at = 0; at < pattern.size(); ++at) pattern[at] = static_cast<std::byte>(mix(1, at));
    fill(codes, pattern);
  }

  // An operand that is read and also written makes two passes.
  Matrix halves_of(int64_t rows, int64_t columns, int passes = 1) {
    return {take(halves, rows * columns * size_of(half), passes), half, rows, columns};
  }
  Matrix floats_of(int64_t rows, int64_t columns, int passes = 1) {
    return {take(floats, rows * columns * int64_t{sizeof(float)}, passes), NumberType::fp32, rows, columns};
  }
  std::span<float> run_of(int64_t count, int passes = 1) { return as_span<float>(floats_of(1, count, passes).bytes()); }
  Bytes codes_of(int64_t bytes, int passes = 1) { return take(codes, bytes, passes); }
  std::span<double> totals() { return as_span<double>(codes_of(2 * int64_t{sizeof(double)})); }
  Indices indices() const { return as_span<const int32_t>(memory_[indices_]); }
  Bytes workspace() const { return memory_[workspace_]; }
  Indices positions() const { return kept_indices(3, std::ssize(indices())); }  // of one sample
  // Room that no pool's refill touches.
  std::span<int32_t> kept_indices(int64_t number, int64_t count) const {
    return slice(as_span<int32_t>(memory_.at(kept_, number)), 0, count);
  }

  const NumberType half;
  int64_t moved_bytes = 0;

 private:
  enum Pool : uint8_t { halves, floats, codes, pool_count };

  void fill(Pool pool, ConstBytes pattern) {
    const Bytes all = memory_.at(pools_, pool);
    memory_.write(pattern, all.first(pattern.size()));
    for (size_t done = pattern.size(); done < all.size(); done *= 2)
      device_.copy(Stream::compute, all.first(done), all.subspan(done));
  }

  Bytes take(Pool pool, int64_t bytes, int passes) {
    int64_t& next = next_.at(pool);
    if (next + bytes > pools_.bytes) next = 0;
    const Bytes taken = slice(memory_.at(pools_, pool), next, bytes);
    next += round_up(bytes, buffer_alignment);
    moved_bytes += passes * bytes;
    return taken;
  }

  Device& device_;
  BufferList list_;
  Buffer pools_, workspace_, indices_, kept_;
  Memory memory_;
  std::array<int64_t, pool_count> next_{};
};

// `kind` is "ceiling", "step" for a kernel that streams memory in a usual step, "other", or "arithmetic".
struct Timed {
  std::string_view name;
  std::string_view kind;
  std::function<void()> run;
  int64_t operations = 0;
};

std::vector<Timed> streaming_kernels(Kernels& k, Operands& o, const Shape& s) {
  static constexpr NormSpec rms{NormKind::rms, 1e-5F};
  static constexpr NormSpec adding{rms.kind, rms.epsilon, Write::add};
  const auto hidden = [&](int passes = 1) { return o.halves_of(s.tokens, s.hidden, passes); };
  const auto inner = [&](int passes = 1) { return o.halves_of(s.tokens, s.inner, passes); };
  const auto scales = [&] { return o.halves_of(1, s.hidden); };
  const auto expand = [&]<typename Block>(Quantization format) {
    k.dequantize(format, o.codes_of(s.inner * s.hidden / Block::elements * int64_t{sizeof(Block)}),
                 o.halves_of(s.inner, s.hidden));
  };
  const int64_t chunk = s.tokens / 4;  // the loss takes 1,024 tokens at a time
  return {
      {"norm", "step", [=, &k] { k.norm(hidden(), scales(), {}, hidden(), rms); }},
      {"norm_backward", "step", [=, &k] { k.norm_backward(hidden(), scales(), hidden(), hidden(2), {}, {}, adding); }},
      {"norm_backward, trained", "step",
       [=, &k, &o] {
         k.norm_backward(hidden(), scales(), hidden(), hidden(2), o.floats_of(1, s.hidden, 2), {}, adding);
       }},
      {"rotate", "step",
       [=, &k, &o] {
         k.rotate(hidden(2), o.floats_of(s.tokens, s.head_size), o.indices(), {s.head_size, false, false});
       }},
      {"activate", "step", [=, &k] { k.activate(inner(), inner(), inner(), Activation::swiglu); }},
      {"activate_backward", "step", [=, &k] { k.activate_backward(inner(2), inner(2), inner(2), Activation::swiglu); }},
      {"dequantize, NF4", "step", [=] { expand.template operator()<Nf4Block>(Quantization::nf4); }},
      {"cross_entropy", "step",
       [=, &k, &o] {
         k.cross_entropy(o.floats_of(chunk, s.vocabulary), o.indices().first(chunk), {},
                         o.halves_of(chunk, s.vocabulary), {}, o.totals(), {1});
       }},
      {"gather_rows", "step", [=, &k, &o] { k.gather_rows(hidden(), o.indices(), hidden()); }},
      {"scatter_rows", "step", [=, &k, &o] { k.scatter_rows(hidden(), o.indices(), hidden(2), -1); }},
      {"convert", "step", [=, &k, &o] { k.convert(o.floats_of(s.tokens, s.hidden), hidden()); }},
      {"dequantize, int8", "other", [=] { expand.template operator()<Int8Block>(Quantization::int8); }},
      {"scale", "other", [=, &k] { k.scale(hidden(), hidden(2), 0.5F, Write::add); }},
      {"capped_softmax", "other",
       [=, &k, &o] {
         // The indices stand for positions, and the window keeps each query's keys within its row.
         k.capped_softmax(o.floats_of(s.tokens, 2 * s.tokens), o.indices(), {}, o.halves_of(s.tokens, 2 * s.tokens), {},
                          {s.tokens, s.tokens, 50});
       }},
      {"attention_to_cache", "other",
       [=, &k, &o] {
         // The indices stand for places in a cache of one sample, so the tokens share their keys.
         k.attention_to_cache(o.halves_of(64, s.hidden), o.halves_of(s.tokens, s.key_width),
                              o.halves_of(s.tokens, s.key_width), o.indices().last(64), o.halves_of(64, s.hidden), {},
                              {s.head_size, s.tokens, s.tokens, 0.1F});
       }},
      {"add_bias", "other", [=, &k] { k.add_bias(scales(), hidden(2)); }},
      {"add_bias_backward", "other", [=, &k, &o] { k.add_bias_backward(hidden(), o.floats_of(1, s.hidden, 2)); }},
      {"add_noise", "other", [=, &k, &o] { k.add_noise(o.indices(), hidden(2), {1, 0.01F}); }},
      {"multiply", "other", [=, &k] { k.multiply(hidden(), scales(), hidden(), Write::replace); }},
      {"inverse_root", "other", [=, &k, &o] { k.inverse_root(o.floats_of(1, s.inner), o.floats_of(1, s.inner)); }},
      {"dropout", "other", [=, &k, &o] { k.dropout(hidden(), o.indices(), hidden(), {1, 0.1F, Write::replace}); }},
  };
}

// Each works on one matrix of an MLP.
std::vector<Timed> optimizer_kernels(Kernels& k, Operands& o, const Shape& s) {
  // A step of 0 keeps the pool positive, as one call's weights are a later one's second moments.
  static constexpr AdamWSpec adamw{0.5F, 1, 0.9F, 0.999F, 0, 1, 1e-8F, 0.1F, 0.001F};
  const int64_t count = s.inner * s.hidden;
  const int64_t lines = s.inner + s.hidden;
  const FactoredSpec factored{0, s.inner, s.hidden, 0.5F};
  const auto weights = [=, &o](int passes = 1) { return o.run_of(count, passes); };
  const auto copy = [=, &o] { return o.halves_of(1, count); };
  const auto codes = [=, &o] { return as_span<uint8_t>(o.codes_of(count, 2)); };
  const auto scales = [=, &o] { return o.run_of(count / moment_block_elements, 2); };
  return {
      {"sum_squares", "step", [=, &k, &o] { k.sum_squares(o.floats_of(1, count), o.totals()); }},
      {"adamw", "step", [=, &k] { k.adamw(weights(), weights(2), weights(2), weights(2), copy(), adamw); }},
      {"adamw_4bit", "other",
       [=, &k, &o] {
         const auto half = [=, &o] { return as_span<uint8_t>(o.codes_of(count / 2, 2)); };
         const auto own_scales = [=, &o] { return o.run_of(count / nibbles::block_elements, 2); };
         k.adamw_4bit(weights(), weights(2), half(), own_scales(), half(), own_scales(), copy(), adamw);
       }},
      {"adamw_8bit", "other",
       [=, &k] { k.adamw_8bit(weights(), weights(2), codes(), scales(), codes(), scales(), copy(), adamw); }},
      {"factored_sums", "other", [=, &k, &o] { k.factored_sums(weights(), o.run_of(lines, 2), factored); }},
      {"factored_norm", "other", [=, &k, &o] { k.factored_norm(weights(), o.run_of(lines), o.totals(), factored); }},
      {"factored_update", "other",
       [=, &k, &o] { k.factored_update(weights(), o.run_of(lines), weights(2), copy(), factored, 1, 1e-4F); }},
  };
}

std::vector<Timed> arithmetic_kernels(Kernels& k, Operands& o, const Shape& s) {
  const auto rows = [&](int64_t columns) { return o.halves_of(s.tokens, columns); };
  const auto product = [=, &k, &o](int64_t width) {
    k.matmul(rows(s.hidden), o.halves_of(width, s.hidden), rows(width), {.transpose_b = true});
  };
  const auto sums = [&] { return o.floats_of(s.tokens, s.hidden / s.head_size); };
  const AttentionSpec causal{s.head_size, {0, static_cast<int32_t>(s.tokens)}};
  const int64_t pairs = s.tokens * (s.tokens + 1) / 2;
  const int64_t wide = s.hidden;
  const int64_t keys = s.key_width;
  return {
      {"matmul, an adapter's", "other", [=] { product(16); }},
      {"matmul, an MLP's", "arithmetic", [=] { product(s.inner); }, 2 * s.tokens * s.hidden * s.inner},
      {"attention", "arithmetic",
       [=, &k, &o] { k.attention(rows(wide), rows(keys), rows(keys), rows(wide), sums(), o.workspace(), causal); },
       4 * pairs * wide},
      {"attention_backward", "arithmetic",
       [=, &k, &o] {
         k.attention_backward(rows(wide), rows(keys), rows(keys), rows(wide), sums(), rows(wide), rows(wide),
                              rows(keys), rows(keys), o.workspace(), causal);
       },
       8 * pairs * wide},
  };
}

// At real sizes, this is a layer of Qwen3-30B-A3B. The first two leave the routing that the others use.
std::vector<Timed> expert_kernels(Kernels& k, Operands& o, const Shape& s) {
  constexpr int64_t chosen = 8;
  const int64_t experts = std::max<int64_t>(s.hidden / 32, 16);
  const int64_t hidden = s.hidden / 2;
  const int64_t inner = 3 * hidden / 4;
  const int64_t rows = s.tokens * chosen;
  const auto choices = o.kept_indices(0, rows);
  const auto places = o.kept_indices(1, rows);
  const auto edges = o.kept_indices(2, experts + 1);
  const auto by_token = [&](int64_t columns, int passes = 1) { return o.floats_of(s.tokens, columns, passes); };
  return {
      {"route", "other",
       [=, &k] { k.route(by_token(experts), {}, choices, by_token(chosen), by_token(2 * experts), {true}); }},
      {"sort_choices", "other", [=, &k] { k.sort_choices(choices, 0, places, edges); }},
      {"route_backward", "other",
       [=, &k] {
         k.route_backward(by_token(experts), {}, choices, by_token(chosen), {}, by_token(experts), {}, {true});
       }},
      {"spread_rows", "other",
       [=, &k, &o, &s] { k.spread_rows(o.halves_of(s.tokens, hidden), places, o.halves_of(rows, hidden)); }},
      {"collect_rows", "other",
       [=, &k, &o, &s] {
         k.collect_rows(o.halves_of(rows, hidden), places, o.halves_of(s.tokens, hidden), Write::replace);
       }},
      {"multiply_by_experts", "arithmetic",
       [=, &k, &o] {
         k.multiply_by_experts(o.halves_of(rows, hidden), o.halves_of(experts * inner, hidden),
                               o.halves_of(rows, inner), edges, {.transpose_b = true});
       },
       2 * rows * hidden * inner},
      {"fill", "other", [=, &k, &o] { k.fill(o.halves_of(rows, inner), 1); }},
      {"scale_runs", "other",
       [=, &k, &o] { k.scale_runs(o.halves_of(rows, inner), o.halves_of(rows, 1), o.halves_of(rows, inner), {}); }},
      {"dot_runs", "other",
       [=, &k, &o] { k.dot_runs(o.halves_of(rows, inner), o.halves_of(rows, inner), o.floats_of(rows, 1)); }},
      {"activate_pairs", "other",
       [=, &k, &o] { k.activate_pairs(o.halves_of(rows, 2 * inner), o.halves_of(rows, inner)); }},
      {"activate_pairs_backward", "other",
       [=, &k, &o] { k.activate_pairs_backward(o.halves_of(rows, 2 * inner, 2), o.halves_of(rows, inner)); }},
      {"weigh_sinks", "other",
       [=, &k, &o] { k.weigh_sinks(by_token(64, 2), o.halves_of(1, 64), by_token(64), by_token(64)); }},
  };
}

// At real sizes, this is a layer of Qwen3.5-9B. Its keys aren't of unit length, so its states overflow, at no cost in
// time.
std::vector<Timed> delta_kernels(Kernels& k, Operands& o, const Shape& s) {
  const int64_t heads = s.hidden / s.head_size;
  const int64_t values = s.hidden;
  const DeltaSpec spec{s.head_size, s.head_size};
  const auto rows = [&](int64_t columns, int passes = 1) { return o.floats_of(s.tokens, columns, passes); };
  const auto taps = [&] { return o.floats_of(4, 2 * s.hidden); };
  const auto inputs = [&] { return o.halves_of(s.tokens, 2 * s.hidden); };
  const int64_t each_pass = 2 * s.tokens * values * s.head_size;
  return {
      {"convolve", "other", [=, &k, &o] { k.convolve(inputs(), taps(), o.positions(), rows(2 * values)); }},
      {"convolve_backward", "other",
       [=, &k, &o] {
         k.convolve_backward(inputs(), taps(), o.positions(), rows(2 * values), rows(2 * values), taps());
       }},
      {"delta_gates", "other",
       [=, &k, &o] { k.delta_gates(rows(2 * heads), o.halves_of(1, heads), o.positions(), rows(2 * heads)); }},
      {"delta_gates_backward", "other",
       [=, &k, &o] {
         k.delta_gates_backward(rows(2 * heads), o.halves_of(1, heads), rows(2 * heads, 2), rows(heads));
       }},
      {"delta_rule", "arithmetic",
       [=, &k, &o] {
         k.delta_rule(rows(values / 2), rows(values / 2), rows(values), rows(2 * heads),
                      o.floats_of(values, spec.value_size), rows(values), rows(values), spec);
       },
       3 * each_pass},
      {"delta_rule_backward", "arithmetic",
       [=, &k] {
         k.delta_rule_backward(rows(values / 2), rows(values / 2), rows(2 * heads), rows(values), rows(values),
                               rows(values / 2), rows(values / 2), rows(values), rows(2 * heads),
                               rows(spec.workspace_columns(heads)).bytes(), spec);
       },
       6 * each_pass},
  };
}

double seconds_of(Device& device, const Timed& timed, int calls) {
  const Timestamp start = device.stamp(Stream::compute);
  for (int call = 0; call < calls; ++call) timed.run();
  const Timestamp end = device.stamp(Stream::compute);
  device.synchronize(device.record(Stream::compute));
  return device.seconds_between(start, end) / calls;
}

void measure(Device& device, Operands& operands, const Timed& timed, bool once) {
  operands.refill();
  operands.moved_bytes = 0;
  std::array<double, 5> times{};
  times.fill(seconds_of(device, timed, 1));  // which also loads the kernel
  const int64_t bytes = operands.moved_bytes;
  if (!once) std::ranges::generate(times, [&] { return seconds_of(device, timed, 8); });
  std::ranges::sort(times);
  const nlohmann::json line{{"name", timed.name},
                            {"kind", timed.kind},
                            {"seconds", times[times.size() / 2]},
                            {"bytes", bytes},
                            {"operations", timed.operations}};
  fmt::print("{}\n", line.dump());
  std::fflush(stdout);
}

}  // namespace

void print_card() {
  nlohmann::json card;
  if (const std::optional<Gpu> gpu = first_gpu()) {
    const Processor& processor = *processor_of(*gpu);
    // An unknown GPU borrows the rates of another, which are not its peaks.
    const bool is_known = processor.name != gpu->name;
    card = {{"id", gpu->id},
            {"name", gpu->name},
            {"has_bf16", processor.has_bf16()},
            {"half_flops", is_known ? processor.half_flops : 0},
            {"memory_rate", is_known ? processor.memory_rate : 0}};
  }
  fmt::print("{}\n", card.dump());
}

void time_device_kernels(bool once) {
  const std::optional<Gpu> gpu = first_gpu();
  const Shape& shape = gpu ? real_shape : small_shape;
  DeviceSetup setup;
  NumberType half = NumberType::fp32;  // in which a CPU computes
  if (gpu) {
    setup = {DeviceKind::cuda, {processor_of(*gpu), gpu->total_bytes}};
    half = setup.hardware.processor->has_bf16() ? NumberType::bf16 : NumberType::fp16;
  }
  const std::unique_ptr<Device> device = make_device(setup);
  Operands operands(*device, shape, half);
  const auto copy = [&] {
    device->copy(Stream::compute, operands.codes_of(shape.pool_bytes / 4), operands.codes_of(shape.pool_bytes / 4));
  };
  measure(*device, operands, {"copy", "ceiling", copy}, once);
  for (const auto list : {streaming_kernels, optimizer_kernels, arithmetic_kernels, expert_kernels, delta_kernels})
    for (const Timed& timed : list(device->kernels(Stream::compute), operands, shape))
      measure(*device, operands, timed, once);
}

}  // namespace ballast
