#include "io/model/safetensors.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

#include "io/error.h"
#include "io/hash.h"
#include "io/model/safetensors_header.h"

namespace ballast {
namespace {

constexpr int64_t max_read_bytes = int64_t{4} << 20;
constexpr int64_t max_conversion_bytes = int64_t{256} << 10;  // still in the processor's cache when it is converted
constexpr int64_t sample_bytes = 1024;

// True for a link whose target is gone as well, so that the error names it.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

[[noreturn]] void refuse_folder(const fs::path& folder) {
  std::error_code error;
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder, error)) names.push_back(entry.path().filename());
  if (error) throw InputError("cannot read the folder {}: {}. Check the path.", text_of(folder), error.message());
  throw InputError("{} {}", text_of(folder), safetensors::explain_missing_weights(names));
}

}  // namespace

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

std::string format_shape(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

WeightFiles WeightFiles::of_file(const fs::path& path) {
  WeightFiles weights;
  weights.origin_ = path;
  weights.add_file(path);
  return weights;
}

WeightFiles WeightFiles::of_model(const fs::path& folder) {
  if (const fs::path single = folder / safetensors::single_file_name; is_listed(single)) return of_file(single);
  const fs::path index_path = folder / safetensors::index_file_name;
  if (!is_listed(index_path)) refuse_folder(folder);

  const std::map<std::string, std::string> index = safetensors::read_index(index_path);
  std::set<std::string> file_names;
  for (const auto& [tensor, file] : index) file_names.insert(file);

  WeightFiles weights;
  weights.origin_ = folder;
  for (const std::string& file : file_names) {
    if (!is_listed(folder / file)) {
      throw InputError("{} lists {}, which is missing. Copy or download that file too.", text_of(index_path), file);
    }
    weights.add_file(folder / file);
  }
  for (const auto& [tensor, file] : index) {
    if (weights.contains(tensor)) continue;
    throw InputError("{} places {} in {}, which doesn't hold it. Copy or download the whole model again.",
                     text_of(index_path), tensor, file);
  }
  return weights;
}

void WeightFiles::add_file(const fs::path& path) {
  files_.push_back(File::open(path));
  for (safetensors::StoredTensor& tensor : safetensors::read_header(files_.back())) {
    const auto [place, is_new] = entries_.try_emplace(
        tensor.name,
        Entry{std::move(tensor.shape), std::move(tensor.type), files_.size() - 1, tensor.offset, tensor.bytes});
    if (is_new) continue;
    throw InputError("{} and {} both hold {}. Copy or download the whole model again.",
                     text_of(files_[place->second.file].path()), text_of(path), tensor.name);
  }
}

const WeightFiles::Entry& WeightFiles::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    throw InputError("{} has no tensor {}. Check that the weights and their config belong together.", text_of(origin_),
                     name);
  }
  return found->second;
}

std::vector<std::string> WeightFiles::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, tensor] : entries_) names.push_back(name);
  return names;
}

bool WeightFiles::contains(const std::string& name) const { return entries_.contains(name); }

const Shape& WeightFiles::shape(const std::string& name) const { return entry(name).shape; }

NumberType WeightFiles::type(const std::string& name) const {
  const Entry& tensor = entry(name);
  for (const NumberType type : {NumberType::fp32, NumberType::bf16, NumberType::fp16}) {
    if (tensor.type == safetensors::spelling_of(type)) return type;
  }
  throw InputError("{}: the tensor {} is stored as {}. Use a model whose weights are fp32, bf16 or fp16.",
                   text_of(files_[tensor.file].path()), name, tensor.type);
}

void WeightFiles::read(const std::string& name, int64_t first, std::span<std::byte> into, NumberType as) const {
  const Entry& tensor = entry(name);
  const NumberType stored = type(name);
  const int64_t count = std::ssize(into) / size_of(as);
  if (first < 0 || first > element_count(tensor.shape) - count || count * size_of(as) != std::ssize(into)) {
    throw std::out_of_range(fmt::format("cannot read {} bytes of {} from element {} of {} {}", into.size(), name_of(as),
                                        first, name, format_shape(tensor.shape)));
  }
  const bool converts = stored != as;
  const int64_t step = std::min(count, (converts ? max_conversion_bytes : max_read_bytes) / size_of(stored));
  std::vector<std::byte> buffer(converts ? step * size_of(stored) : 0);
  for (int64_t done = 0; done < count; done += step) {
    const int64_t length = std::min(step, count - done);
    const std::span<std::byte> result = into.subspan(done * size_of(as), length * size_of(as));
    const std::span<std::byte> raw = converts ? std::span(buffer).first(length * size_of(stored)) : result;
    files_[tensor.file].read_at(tensor.offset + (first + done) * size_of(stored), raw);
    if (converts) convert(raw, stored, result, as);
  }
}

std::string WeightFiles::fingerprint() const {
  Fingerprint fingerprint;
  std::vector<std::byte> sample;
  for (const auto& [name, tensor] : entries_) {
    fingerprint.add(name).add(format_shape(tensor.shape)).add(tensor.type);
    sample.resize(std::min(sample_bytes, tensor.bytes));
    const int64_t last = tensor.bytes - std::ssize(sample);
    for (const int64_t start : {int64_t{0}, last / 2, last}) {
      files_[tensor.file].read_at(tensor.offset + start, sample);
      fingerprint.add(sample);
    }
  }
  return fingerprint.hex();
}

}  // namespace ballast
