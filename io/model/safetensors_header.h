#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"
#include "io/model/safetensors.h"

// What the reader, the writer and the hub's client share of the safetensors format.
namespace ballast::safetensors {

inline constexpr std::string_view single_file_name = "model.safetensors";
inline constexpr std::string_view index_file_name = "model.safetensors.index.json";

constexpr std::string_view spelling_of(NumberType type) {
  if (type == NumberType::fp32) return "F32";
  return type == NumberType::bf16 ? "BF16" : "F16";
}

struct StoredTensor {
  std::string name;
  Shape shape;
  std::string type;
  int64_t offset;  // from the start of the file
  int64_t bytes;
};

// The file's tensors, which are checked to cover the rest of it exactly.
std::vector<StoredTensor> read_header(const File& file);

// For each tensor, the name of its file, which is checked to lie in the index's folder.
std::map<std::string, std::string> read_index(const fs::path& path);

// Why a model with these files, and no safetensors weights, can't be read, and what to do about it.
std::string explain_missing_weights(const std::vector<std::string>& file_names);

}  // namespace ballast::safetensors
