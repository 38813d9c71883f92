#include "checkpoint/shard_writer.h"

#include <hdf5.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <highfive/H5File.hpp>
#include <highfive/H5Utility.hpp>
#include <mutex>
#include <tuple>

#include "checkpoint/format.h"
#include "io/hash.h"

// HDF5 lays a shard out in a sparse file in memory, where only its metadata takes room, and plain writes put that and
// the data on disk. So HDF5 never meets a full disk, which it doesn't survive, nor a file system without locks.
namespace ballast::checkpoint {
namespace {

using Ranges = std::vector<const HeldRange*>;

constexpr std::string_view table_name = "blocks";

int64_t bytes_of(const HeldRange& range) { return range.count * element_bytes(range.array.type); }

// Enough for all of HDF5's metadata, which then stands in one piece at the start of the file.
int64_t metadata_bytes(const Ranges& ranges) {
  int64_t bytes = 2048;
  for (const HeldRange* range : ranges) bytes += 400 + 2 * std::ssize(range->array.tensor);
  return bytes;
}

bool is_word(std::string_view name) {
  return !name.empty() && name != "." &&
         std::ranges::all_of(name, [](char c) { return c > ' ' && c <= '~' && c != '/'; });
}

// The ranges that hold something, in the table's order.
Ranges stored_ranges(const fs::path& path, std::span<const HeldRange> ranges) {
  Ranges stored;
  for (const HeldRange& range : ranges) {
    const Array& array = range.array;
    const bool inside = range.first >= 0 && range.count > 0 && range.count <= array.elements - range.first;
    if (!is_word(array.tensor) || !is_word(array.field) || array.field == table_name || (range.count != 0 && !inside)) {
      throw Failure("cannot write {}: {} elements from {} of '{}' of '{}' are not a valid range.", text_of(path),
                    range.count, range.first, array.field, array.tensor);
    }
    if (inside) stored.push_back(&range);
  }
  const auto key = [](const HeldRange* range) { return std::tie(range->array.tensor, range->array.field); };
  std::ranges::sort(stored, {}, key);
  if (const auto twice = std::ranges::adjacent_find(stored, {}, key); twice != stored.end()) {
    throw Failure("cannot write {}: it is given two ranges of {} of {}.", text_of(path), (*twice)->array.field,
                  (*twice)->array.tensor);
  }
  return stored;
}

// The limit binds a file in memory too, and passing it raises a signal that ends the process.
void check_size_limit(const fs::path& path, const Ranges& ranges) {
  int64_t bytes = 4 * metadata_bytes(ranges);
  for (const HeldRange* range : ranges)
    bytes += bytes_of(*range) + blocks_in(bytes_of(*range)) * int64_t{sizeof(Block)};
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(bytes) > limit.rlim_cur) {
    throw Failure("cannot write {}: it needs up to {} bytes, and files are limited to {}. Raise `ulimit -f`.",
                  text_of(path), bytes, limit.rlim_cur);
  }
}

class MemoryFile {
 public:
  explicit MemoryFile(const fs::path& purpose) : descriptor_(memfd_create("shard", MFD_CLOEXEC)) {
    if (descriptor_ < 0) {
      throw Failure("cannot write {}: {}", text_of(purpose), std::generic_category().message(errno));
    }
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  std::string path() const { return fmt::format("/proc/self/fd/{}", descriptor_); }

 private:
  int descriptor_;
};

struct InMemory {
  static void apply(hid_t list) {
    H5Pset_fapl_stdio(list);  // the default driver resolves links, and a file in memory has no real path
    H5Pset_file_locking(list, false, true);
    H5Pset_small_data_block_size(list, 0);
  }
};

// Data sets get their place at once, and nothing is written to it.
struct Reserved {
  static void apply(hid_t list) {
    H5Pset_layout(list, H5D_CONTIGUOUS);
    H5Pset_alloc_time(list, H5D_ALLOC_TIME_EARLY);
    H5Pset_fill_time(list, H5D_FILL_TIME_NEVER);
    H5Pset_obj_track_times(list, false);
  }
};

struct Layout {
  std::vector<Block> blocks;  // without their checksums
  int64_t table_offset = 0;
};

Layout lay_out(const std::string& path, const Label& label, const Ranges& ranges) {
  static std::mutex hdf5;  // a site's own build need not be thread-safe
  const std::scoped_lock lock(hdf5);
  const HighFive::SilenceHDF5 silence;
  HighFive::FileAccessProps access;
  access.add(InMemory{});
  access.add(HighFive::FileVersionBounds(H5F_LIBVER_V18, H5F_LIBVER_V18));
  access.add(HighFive::MetadataBlockSize(metadata_bytes(ranges)));
  HighFive::DataSetCreateProps reserved;
  reserved.add(Reserved{});

  HighFive::File file(path, HighFive::File::Truncate, access);
  file.createAttribute("version", int64_t{format_version});
  file.createAttribute("run_id", label.run_id);
  file.createAttribute("step", label.step);
  file.createAttribute("rank", label.rank);
  const HighFive::DataType f32 = HighFive::AtomicType<float>();
  const HighFive::DataType u8 = HighFive::AtomicType<uint8_t>();
  Layout layout;
  for (const HeldRange* range : ranges) {
    const Array& array = range->array;
    auto set =
        file.createDataSet(array.field + "/" + array.tensor, HighFive::DataSpace(static_cast<size_t>(range->count)),
                           array.type == ElementType::f32 ? f32 : u8, reserved);
    set.createAttribute("first", range->first);
    const auto offset = static_cast<int64_t>(set.getOffset());
    for (int64_t done = 0; done < bytes_of(*range); done += block_bytes) {
      layout.blocks.push_back({offset + done, std::min(block_bytes, bytes_of(*range) - done)});
    }
  }
  const auto table = file.createDataSet(std::string(table_name), HighFive::DataSpace(layout.blocks.size(), size_t{3}),
                                        HighFive::AtomicType<uint64_t>(), reserved);
  if (!layout.blocks.empty()) layout.table_offset = static_cast<int64_t>(table.getOffset());
  file.flush();
  return layout;
}

void write_at(const File& file, int64_t offset, std::span<const std::byte> bytes) {
  if (lseek(file.descriptor(), offset, SEEK_SET) < 0) {
    throw Failure("cannot write {}: {}", text_of(file.path()), std::generic_category().message(errno));
  }
  file.write(bytes);
}

bool all_finite(std::span<const std::byte> floats) {
  constexpr uint32_t exponent = 0x7F800000;
  uint32_t found = 0;  // no early exit, so that the loop is vectorised
  for (size_t at = 0; at < floats.size() / 4; ++at) {
    uint32_t bits = 0;
    std::memcpy(&bits, floats.data() + 4 * at, 4);
    found |= static_cast<uint32_t>((bits & exponent) == exponent);
  }
  return found == 0;
}

// Returns where HDF5's part of the file ends.
int64_t write_metadata(const File& file, const Label& label, const Ranges& ranges, Layout& layout) {
  const MemoryFile memory(file.path());
  try {
    layout = lay_out(memory.path(), label, ranges);
  } catch (const HighFive::Exception& error) {
    throw Failure("cannot write {}: {}", text_of(file.path()), error.what());
  }
  const File skeleton = File::open(memory.path());
  for (const Extent& extent : outside_blocks(layout.blocks, skeleton.size())) {
    std::vector<std::byte> bytes(extent.bytes);
    skeleton.read_at(extent.offset, bytes);
    write_at(file, extent.offset, bytes);
  }
  return skeleton.size();
}

void write_blocks(const File& file, const Ranges& ranges, std::vector<Block>& blocks) {
  auto block = blocks.begin();
  for (const HeldRange* range : ranges) {
    const Array& array = range->array;
    for (int64_t done = 0; done < bytes_of(*range); done += block_bytes, ++block) {
      const std::span<const std::byte> bytes = range->bytes(done, block->bytes);
      if (std::ssize(bytes) != block->bytes) {
        throw Failure("cannot write {}: {} of {} gave {} bytes, not {}.", text_of(file.path()), array.field,
                      array.tensor, bytes.size(), block->bytes);
      }
      if (array.type == ElementType::f32 && !all_finite(bytes)) {
        throw Failure("{} is not saved: {} of {} holds a number that isn't finite. Lower the learning rate.",
                      text_of(file.path()), array.field, array.tensor);
      }
      block->checksum = checksum(bytes);
      write_at(file, block->offset, bytes);
    }
  }
}

}  // namespace

std::string write_shard(const fs::path& folder, int rank, const std::string& run_id, int64_t step,
                        std::span<const HeldRange> ranges, const std::function<void()>& when_read) {
  const fs::path path = folder / shard_name(rank);
  if (!is_word(run_id) || run_id.size() > 128) {
    throw Failure("cannot write {}: '{}' is not a valid run id.", text_of(path), run_id);
  }
  const Ranges stored = stored_ranges(path, ranges);
  check_size_limit(path, stored);
  Receipt receipt{.label = {run_id, step, rank}};

  const File file = File::create(path);
  Layout layout;
  const int64_t end = write_metadata(file, receipt.label, stored, layout);
  write_blocks(file, stored, layout.blocks);
  if (when_read) when_read();
  const auto table = std::as_bytes(std::span(layout.blocks));
  write_at(file, layout.table_offset, table);
  const std::string label = format_label(receipt.label);
  write_at(file, end, std::as_bytes(std::span(label)));
  file.sync();

  receipt.shard = {end + label_bytes, layout.table_offset, std::ssize(layout.blocks), checksum(table),
                   checksum_outside(File::open(path), layout.blocks)};
  for (const HeldRange& range : ranges) receipt.ranges.push_back({range.array, range.first, range.count, {}});
  return format_receipt(receipt);
}

}  // namespace ballast::checkpoint
