#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/data/packing.h"
#include "io/data/prepared.h"
#include "io/files.h"
#include "io/hash.h"

namespace ballast {

// Fills a folder of the cache:
//   tokens.bin   for each sample its ids, then its labels
//   offsets.bin  the number of tokens before each sample, then the total
//   sums.bin     the checksum of each sample
//   rows.bin     the Layout of each split; then, for several test sets, the number at which each one's samples end
//   summary.txt  a checksum of all but the tokens, one of the tokens, the fingerprint and the report
// Numbers are in the machine's byte order.
class CacheWriter {
 public:
  explicit CacheWriter(const fs::path& folder);

  void add(std::span<const int32_t> ids, std::span<const int32_t> labels);
  std::span<const int32_t> lengths() const { return lengths_; }
  void finish(const Layout& train, const Layout& validation, std::span<const int32_t> set_ends,
              std::string_view report);

 private:
  void flush();

  fs::path folder_;
  File tokens_file_;
  File offsets_file_;
  File sums_file_;
  std::vector<int32_t> pending_tokens_;
  std::vector<int64_t> pending_offsets_ = {0};
  std::vector<uint64_t> pending_sums_;
  int64_t token_count_ = 0;
  std::vector<int32_t> lengths_;
  Fingerprint fingerprint_;
};

// How much of the cache to verify. The tokens are too many for every rank to read at the start, so most ranks check
// only the `layout`.
enum class CacheCheck { layout, whole };

// Maps what a CacheWriter wrote. The evaluation sets have no names yet. Empty if the folder is missing, or a file in it
// is missing or damaged.
std::optional<PreparedData> open_cache(const fs::path& folder, CacheCheck check);

}  // namespace ballast
