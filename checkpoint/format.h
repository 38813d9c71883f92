#pragma once

#include <bit>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/shard_writer.h"

// The files of a checkpoint, as docs/checkpoints.md describes them. Released checkpoints must open for ever: a change
// that an older reader would misread needs a new version.
namespace ballast::checkpoint {

static_assert(std::endian::native == std::endian::little, "numbers are stored as they lie in memory");

constexpr int format_version = 1;
inline const std::string manifest_name = "manifest.json";
inline const std::string model_prefix = "model/";  // of the attachments that come from the base model

std::string shard_name(int64_t rank);
std::string_view type_name(ElementType type);
std::optional<ElementType> parse_element_type(std::string_view name);

// A row of a shard's table. The rows follow the arrays by tensor, then field, and each array's blocks in order.
struct Block {
  int64_t offset = 0;
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

constexpr int64_t blocks_in(int64_t bytes) { return (bytes + block_bytes - 1) / block_bytes; }

struct Extent {
  int64_t offset = 0;
  int64_t bytes = 0;
};

// The parts of a file that are in no block, in order.
std::vector<Extent> outside_blocks(std::vector<Block> blocks, int64_t file_bytes);
uint64_t checksum_outside(const File& file, const std::vector<Block>& blocks);

// A shard ends with a line that says whose it is, so that a stray one can be named without HDF5.
struct Label {
  std::string run_id;
  int64_t step = 0;
  int64_t rank = 0;
  bool operator==(const Label&) const = default;
};

constexpr int64_t label_bytes = 256;
std::string format_label(const Label& label);
std::optional<Label> read_label(const File& file);

struct Shard {
  int64_t bytes = 0;
  int64_t table_offset = 0;
  int64_t blocks = 0;
  uint64_t table_checksum = 0;
  uint64_t rest_checksum = 0;  // of all that is in no block
};

// What a rank reports of the shard that it has written, to the rank that commits the checkpoint.
struct Receipt {
  Label label;
  Shard shard;
  std::vector<HeldRange> ranges;  // without their bytes
};

std::string format_receipt(const Receipt& receipt);
Receipt parse_receipt(const std::string& text);

// One rank's part of an array.
struct Piece {
  int64_t rank = 0;
  int64_t first = 0;
  int64_t count = 0;
  int64_t first_block = 0;  // its row in the shard's table
};

struct StoredArray {
  Array array;
  std::vector<Piece> pieces;  // in order, with no gap
};

// All that manifest.json holds.
struct Index {
  Manifest manifest;
  std::map<int64_t, Shard> shards;                                    // by rank
  std::map<std::pair<std::string, std::string>, StoredArray> arrays;  // by tensor and field
  std::map<std::string, uint64_t> attachments;                        // checksums, by relative path
};

// Throws Failure unless the receipts are this save's, and cover every array exactly once.
Index build_index(const Manifest& manifest, std::span<const std::string> receipts);

void write_index(const fs::path& folder, const Index& index);
// Throws Damage, or a plain InputError for a newer format.
Index read_index(const fs::path& folder, const std::string& name = manifest_name);

// The table of a shard, of which only those bytes need be there. Throws Damage.
std::vector<Block> read_blocks(const File& file, const Shard& shard);

// Checks every byte of one shard, wherever the others are. Throws Damage. It calls `tick` after each block.
void verify_shard(const fs::path& folder, const Index& index, int64_t rank, const std::function<void()>& tick);

// Whether a folder has a manifest of Ballast's or a shard, however damaged.
bool resembles_checkpoint(const fs::path& folder);

bool is_present(const fs::path& path);

// A file's exact bytes.
std::string read_bytes(const fs::path& path);

// A folder's entries by name. None if it is gone.
std::vector<fs::path> entries_of(const fs::path& folder);

// N, if `name` is exactly `prefix` and N in decimal.
std::optional<int64_t> number_after(std::string_view prefix, std::string_view name);

}  // namespace ballast::checkpoint
