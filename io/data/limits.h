#pragma once

#include <cstddef>
#include <cstdint>

// What one record may have, in every format.
namespace ballast {

constexpr int64_t max_record_bytes = int64_t{64} << 20;  // uncompressed; also of the blank space between two records
constexpr int max_record_depth = 128;
constexpr size_t max_record_keys = 4096;  // in one object: adding a key to a Json takes linear time

}  // namespace ballast
