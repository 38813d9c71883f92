#include "checkpoint/format.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>

#include "io/hash.h"

namespace ballast::checkpoint {
namespace {

constexpr std::string_view label_start = "ballast-shard";

void add_receipt(Index& index, const Receipt& receipt) {
  const Label& label = receipt.label;
  const Label expected{index.manifest.run.id, index.manifest.position.step, label.rank};
  if (label != expected) {
    throw Failure("{} was written for step {} of run {}, and this save is step {} of run {}.", shard_name(label.rank),
                  label.step, label.run_id, expected.step, expected.run_id);
  }
  if (!index.shards.emplace(label.rank, receipt.shard).second) {
    throw Failure("{} was written twice in one save.", shard_name(label.rank));
  }
  for (const HeldRange& range : receipt.ranges) {
    const Array& array = range.array;
    auto& stored = index.arrays.try_emplace({array.tensor, array.field}, StoredArray{array, {}}).first->second;
    if (stored.array.type != array.type || stored.array.elements != array.elements) {
      throw Failure("the ranks disagree on the type or size of {} of {}.", array.field, array.tensor);
    }
    if (range.count > 0) stored.pieces.push_back({label.rank, range.first, range.count});
  }
}

void check_coverage(StoredArray& stored) {
  std::ranges::sort(stored.pieces, {}, &Piece::first);
  const Array& array = stored.array;
  int64_t next = 0;
  for (const Piece& piece : stored.pieces) {
    if (piece.first < next) {
      throw Failure("two ranks saved element {} of {} of {}.", piece.first, array.field, array.tensor);
    }
    if (piece.first > next) break;
    next += piece.count;
  }
  if (next != array.elements) throw Failure("no rank saved element {} of {} of {}.", next, array.field, array.tensor);
}

void check_tensors(const Index& index) {
  std::set<std::string> names;
  for (const TensorInfo& tensor : index.manifest.run.tensors) {
    if (!names.insert(tensor.name).second) throw Failure("the run lists {} twice.", tensor.name);
    const auto found = index.arrays.find({tensor.name, weight_field});
    if (found == index.arrays.end()) throw Failure("no rank saved the weights of {}.", tensor.name);
    const Array& weights = found->second.array;
    if (weights.type != ElementType::f32 || weights.elements != element_count(tensor.shape) || weights.elements == 0) {
      throw Failure("{} has the shape {}, and its weights were saved as {} elements of {}.", tensor.name,
                    format_shape(tensor.shape), weights.elements, type_name(weights.type));
    }
  }
  if (names.empty()) throw Failure("the run has no trainable tensor to save.");
  for (const auto& [key, stored] : index.arrays) {
    if (!names.contains(key.first)) throw Failure("a rank saved {}, which is not a tensor of the run.", key.first);
  }
}

}  // namespace

std::string shard_name(int64_t rank) { return fmt::format("rank-{:05}.h5", rank); }

std::string_view type_name(ElementType type) { return type == ElementType::f32 ? "f32" : "u8"; }

std::optional<ElementType> parse_element_type(std::string_view name) {
  for (const ElementType type : {ElementType::f32, ElementType::u8}) {
    if (name == type_name(type)) return type;
  }
  return std::nullopt;
}

std::vector<Extent> outside_blocks(std::vector<Block> blocks, int64_t file_bytes) {
  std::ranges::sort(blocks, {}, &Block::offset);
  blocks.push_back({file_bytes, 0});
  std::vector<Extent> extents;
  int64_t next = 0;
  for (const Block& block : blocks) {
    if (block.offset > next) extents.push_back({next, block.offset - next});
    next = block.offset + block.bytes;
  }
  return extents;
}

uint64_t checksum_outside(const File& file, const std::vector<Block>& blocks) {
  std::vector<std::byte> rest;
  for (const Extent& extent : outside_blocks(blocks, file.size())) {
    rest.resize(rest.size() + extent.bytes);
    file.read_at(extent.offset, std::span(rest).last(extent.bytes));
  }
  return checksum(rest);
}

std::string format_label(const Label& label) {
  const std::string words =
      fmt::format("{} {} run {} step {} rank {}", label_start, format_version, label.run_id, label.step, label.rank);
  return fmt::format("{:<{}}\n", words, label_bytes - 1);
}

std::optional<Label> read_label(const File& file) {
  if (file.size() < label_bytes) return std::nullopt;
  std::string text(label_bytes, '\0');
  file.read_at(file.size() - label_bytes, std::as_writable_bytes(std::span(text)));
  std::istringstream words(text);
  std::string start;
  std::string skipped;
  Label label;
  words >> start >> skipped >> skipped >> label.run_id >> skipped >> label.step >> skipped >> label.rank;
  const bool printable = std::ranges::all_of(label.run_id, [](char c) { return c > ' ' && c <= '~'; });
  if (!words || start != label_start || !printable) return std::nullopt;
  return label;
}

std::string format_receipt(const Receipt& receipt) {
  const auto& [label, shard, ranges] = receipt;
  std::string text =
      fmt::format("{} {} {} {} {} {} {} {} {}\n", label.run_id, label.step, label.rank, shard.bytes, shard.table_offset,
                  shard.blocks, shard.table_checksum, shard.rest_checksum, ranges.size());
  for (const HeldRange& range : ranges) {
    text += fmt::format("{} {} {} {} {} {}\n", range.array.tensor, range.array.field, type_name(range.array.type),
                        range.array.elements, range.first, range.count);
  }
  return text;
}

Receipt parse_receipt(const std::string& text) {
  Receipt receipt;
  auto& [label, shard, ranges] = receipt;
  std::istringstream words(text);
  size_t count = 0;
  words >> label.run_id >> label.step >> label.rank >> shard.bytes >> shard.table_offset >> shard.blocks >>
      shard.table_checksum >> shard.rest_checksum >> count;
  while (words && ranges.size() < count) {
    HeldRange& range = ranges.emplace_back();
    std::string type;
    words >> range.array.tensor >> range.array.field >> type >> range.array.elements >> range.first >> range.count;
    range.array.type = parse_element_type(type).value_or(ElementType::f32);
  }
  if (!words) throw Failure("a rank's receipt for its shard is incomplete.");
  return receipt;
}

Index build_index(const Manifest& manifest, std::span<const std::string> receipts) {
  Index index{.manifest = manifest};
  for (const std::string& receipt : receipts) {
    if (!receipt.empty()) add_receipt(index, parse_receipt(receipt));
  }
  check_tensors(index);
  for (auto& [key, stored] : index.arrays) check_coverage(stored);
  return index;
}

bool resembles_checkpoint(const fs::path& folder) {
  for (const fs::path& entry : entries_of(folder)) {
    if (text_of(entry.filename()).starts_with("rank-") && entry.extension() == ".h5") return true;
  }
  try {
    return read_text(folder / manifest_name).find("\"ballast-checkpoint\"") != std::string::npos;
  } catch (const InputError&) {
    return false;
  }
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::string read_bytes(const fs::path& path) {
  const File file = File::open(path);
  std::string bytes(file.size(), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != fs::directory_iterator(); at.increment(error)) {
    entries.push_back(at->path());
  }
  if (error && error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory) {
    throw InputError("cannot list {}: {}. Check the folder's permissions.", text_of(folder), error.message());
  }
  std::ranges::sort(entries);
  return entries;
}

std::optional<int64_t> number_after(std::string_view prefix, std::string_view name) {
  if (!name.starts_with(prefix)) return std::nullopt;
  name.remove_prefix(prefix.size());
  int64_t number = -1;
  std::from_chars(name.data(), name.data() + name.size(), number);
  if (number < 0 || std::to_string(number) != name) return std::nullopt;
  return number;
}

}  // namespace ballast::checkpoint
