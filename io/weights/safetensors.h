#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "io/files.h"
#include "io/weights/rounding.h"
#include "io/weights/stored_tensor.h"

namespace ballast {

class Mxfp4Reader;
struct WeightFormat;

// The tensors of a model or an adapter, in one file or several. Opening reads and checks only the headers, and no
// file is mapped, so memory doesn't grow with what is read. A pair of tensors in MXFP4 appears as the one
// bf16 tensor that it stands for. Thread-safe.
class WeightFiles {
 public:
  // model.safetensors or the files that its index lists; failing those, pytorch_model.bin or the files of its index.
  static WeightFiles of_model(const fs::path& folder);
  static WeightFiles of_file(const fs::path& path);  // safetensors, unless it ends in .bin

  std::vector<std::string> names() const;
  bool contains(const std::string& name) const;
  // These throw InputError for a tensor that is missing. The last two also refuse one that isn't fp32, bf16 or fp16.
  const Shape& shape(const std::string& name) const;
  const fs::path& file_of(const std::string& name) const;
  NumberType type(const std::string& name) const;
  // Fills `into` with the row-major elements from `first` on, as `as`. Reads only those, at most 4 MiB at a time.
  void read(const std::string& name, int64_t first, std::span<std::byte> into, NumberType as) const;

  // Changes with the names, shapes, types and sampled contents, but not with the files' place, times, division or
  // format: a tied tensor's second name, which safetensors can't hold, is left out. Reads a few KiB of each tensor.
  std::string fingerprint() const;
  // Returns, by name, a hash of all the bytes of each stored tensor except an alias. Several processes may each take
  // one of the `shares`.
  std::map<std::string, std::string> checksums(int share = 0, int shares = 1) const;

 private:
  struct Entry : StoredTensor {
    size_t file;
  };

  static WeightFiles of_file(const fs::path& path, const WeightFormat& format);
  static WeightFiles of_index(const fs::path& folder, const WeightFormat& format);
  void add_file(const fs::path& path, const WeightFormat& format);
  void find_mxfp4();
  const Entry& entry(const std::string& name) const;
  void read_mxfp4(const std::string& name, int64_t first, std::span<std::byte> into, NumberType as) const;

  fs::path origin_;
  std::vector<File> files_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, Entry> mxfp4_entries_;  // with no bytes of their own
  std::shared_ptr<Mxfp4Reader> mxfp4_;
};

// A tensor to write, whose elements are asked for in bounded pieces, in order.
struct TensorSource {
  std::string name;
  Shape shape;
  NumberType type;
  std::function<void(int64_t first, std::span<float> into)> read;
  Rounding rounding = Rounding::nearest;
};

// The file appears whole and synced, or not at all. Throws Failure for a finite value that overflows fp16.
void write_safetensors(const fs::path& path, std::span<const TensorSource> tensors);

// Writes model.safetensors; or, past `max_file_bytes`, numbered files and their index, as transformers does.
void write_model_weights(const fs::path& folder, std::span<const TensorSource> tensors,
                         int64_t max_file_bytes = 5'000'000'000);

}  // namespace ballast
