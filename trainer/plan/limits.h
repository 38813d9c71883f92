#pragma once

#include <cstdint>

// Sizes that the plan counts, and that the code which runs it must keep to.
namespace ballast {

constexpr int64_t buffer_alignment = 256;
constexpr int64_t staging_bytes = int64_t{4} << 20;  // loading and saving move this much at a time
constexpr int64_t cpu_attention_block = 128;         // queries whose scores a thread holds at once

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }
constexpr int64_t round_up(int64_t total, int64_t part) { return divide_up(total, part) * part; }

}  // namespace ballast
