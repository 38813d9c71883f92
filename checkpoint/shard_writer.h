#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>

#include "checkpoint/manifest.h"

namespace ballast::checkpoint {

constexpr int64_t block_bytes = int64_t{4} << 20;

// The elements of an array that one rank holds.
struct HeldRange {
  Array array;
  int64_t first = 0;
  int64_t count = 0;
  // Gives `size` bytes, at most block_bytes, from byte `offset` of the range. They stay valid until the next call.
  std::function<std::span<const std::byte>(int64_t offset, int64_t size)> bytes;
};

constexpr int64_t shard_writer_bytes(int64_t ranges) { return (int64_t{8} << 20) + ranges * (8 << 10); }

// Writes and syncs rank-NNNNN.h5 in `folder`. Refuses numbers that aren't finite. Returns a receipt, as opaque text,
// for the rank that commits. Any thread may call it. It copies no block, and needs shard_writer_bytes of memory.
// It calls `when_read` once it has no more need of the ranges' bytes, before it waits for the disk.
std::string write_shard(const fs::path& folder, int rank, const std::string& run_id, int64_t step,
                        std::span<const HeldRange> ranges, const std::function<void()>& when_read = {});

}  // namespace ballast::checkpoint
