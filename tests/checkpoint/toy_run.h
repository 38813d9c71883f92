#pragma once

#include <fstream>
#include <numeric>

#include "checkpoint/format.h"
#include "checkpoint/reader.h"
#include "checkpoint/run_folder.h"
#include "tests/support/support.h"

// A run that trains nothing: each number is a function of its place, so any reader can be checked.
namespace ballast::checkpoint::toy {

// Exact in fp32, and mostly not in a half type.
inline float value(const std::string& name, int64_t step, int64_t element) {
  const int64_t salt = std::accumulate(name.begin(), name.end(), int64_t{0});
  return static_cast<float>((element * 7919 + salt * 31 + step * 101) % 65521 - 32760) / 32768.0F;
}

inline std::vector<float> values(const std::string& name, int64_t step, int64_t first, int64_t count) {
  std::vector<float> result(count);
  for (int64_t at = 0; at < count; ++at) result[at] = value(name, step, first + at);
  return result;
}

inline Manifest manifest(int64_t step, std::vector<TensorInfo> tensors = {{"w", {5, 7}}, {"norm", {3}}}) {
  return {.run = {.id = "run-a", .base_model = "org/base", .tensors = std::move(tensors)},
          .position = {.step = step, .total_steps = 100}};
}

// Gives each rank its share of every tensor's weights. A rank with no share writes nothing.
inline std::vector<std::string> write_shards(const fs::path& staging, const Manifest& manifest,
                                             const std::vector<int64_t>& shares = {1, 1}) {
  const int64_t step = manifest.position.step;
  const int64_t total = std::reduce(shares.begin(), shares.end());
  std::vector<std::string> receipts;
  std::vector<float> buffer;
  int64_t before = 0;
  for (int rank = 0; rank < std::ssize(shares); before += shares[rank++]) {
    std::vector<HeldRange> ranges;
    for (const TensorInfo& tensor : manifest.run.tensors) {
      const int64_t elements = element_count(tensor.shape);
      const int64_t first = elements * before / total;
      ranges.push_back({{tensor.name, weight_field, ElementType::f32, elements},
                        first,
                        elements * (before + shares[rank]) / total - first,
                        [&buffer, &tensor, step, first](int64_t offset, int64_t size) {
                          buffer = values(tensor.name, step, first + offset / 4, size / 4);
                          return std::as_bytes(std::span(buffer));
                        }});
    }
    receipts.push_back(shares[rank] > 0 ? write_shard(staging, rank, manifest.run.id, step, ranges) : "");
  }
  return receipts;
}

inline fs::path save(RunFolder& run, const Manifest& manifest, const std::vector<int64_t>& shares = {1, 1},
                     const Attachments& attachments = {}) {
  const fs::path staging = run.begin_save(manifest.position.step);
  return run.commit(staging, manifest, write_shards(staging, manifest, shares), attachments);
}

inline std::vector<float> read(Reader& reader, const std::string& tensor, int64_t first, int64_t count) {
  std::vector<float> result(count);
  reader.read(tensor, weight_field, first, std::as_writable_bytes(std::span(result)));
  return result;
}

inline bool holds_its_values(const fs::path& checkpoint) {
  Reader reader(checkpoint);
  for (const TensorInfo& tensor : reader.manifest().run.tensors) {
    const int64_t count = element_count(tensor.shape);
    if (read(reader, tensor.name, 0, count) != values(tensor.name, reader.manifest().position.step, 0, count)) {
      return false;
    }
  }
  return true;
}

inline void flip(const fs::path& path, int64_t offset, int bits = 1) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(offset).get();
  file.seekp(offset).put(static_cast<char>(byte ^ bits));
}

// Flips a bit of the first weight of `tensor`, which the first shard holds.
inline void spoil_weight(const fs::path& checkpoint, const std::string& tensor, int64_t step) {
  const fs::path shard = checkpoint / "rank-00000.h5";
  const std::vector<float> start = values(tensor, step, 0, 2);
  const size_t offset = read_bytes(shard).find(std::string_view(reinterpret_cast<const char*>(start.data()), 8));
  flip(shard, static_cast<int64_t>(offset));
}

// Empty if `action` throws no Failure.
inline std::string failure(const std::function<void()>& action) {
  try {
    action();
  } catch (const Failure& error) {
    return error.what();
  }
  return "";
}

// Every path below `folder`, with each file's contents.
inline std::map<std::string, std::string> snapshot(const fs::path& folder) {
  std::map<std::string, std::string> contents;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    contents[entry.path().lexically_relative(folder)] = entry.is_regular_file() ? read_bytes(entry.path()) : "";
  }
  return contents;
}

inline std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path& entry : entries_of(folder)) names.push_back(entry.filename());
  return names;
}

}  // namespace ballast::checkpoint::toy
