#pragma once

#include <cstddef>

// A template comes with a downloaded model, so what it may use is bounded, far above what real ones need.
namespace ballast::jinja::limits {

inline constexpr size_t source_bytes = size_t{1} << 20;
inline constexpr int syntax_depth = 400;  // tags, brackets and operators within one another

// For each rendering:
inline constexpr size_t steps = 50'000'000;  // a step is one operation, one item, or 32 bytes of text
inline constexpr int depth = 1000;           // as syntax_depth, but through macro calls and nested values too
inline constexpr size_t text_bytes = size_t{64} << 20;     // the output, and any one string
inline constexpr size_t memory_bytes = size_t{256} << 20;  // all the values that it makes
inline constexpr size_t range_items = 100'000;             // as in Jinja's sandbox

}  // namespace ballast::jinja::limits
