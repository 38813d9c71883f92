#include "trainer/shard/initial_weights.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "io/error.h"
#include "io/hash.h"
#include "trainer/kernels/random.h"

namespace ballast {
namespace {

// Tables that older releases of transformers saved beside the weights, and that follow from the config.
bool is_derived(const std::string& name) {
  return name.ends_with(".inv_freq") || name.ends_with(".attn.bias") || name.ends_with(".masked_bias");
}

std::string head_name(const Job& job) { return job.model.head_module + ".weight"; }

}  // namespace

InitialWeights::InitialWeights(const fs::path& model_folder, const fs::path& adapter_folder)
    : model_folder_(model_folder), adapter_folder_(adapter_folder), base_(WeightFiles::of_model(model_folder)) {
  if (!adapter_folder.empty()) adapter_ = WeightFiles::of_file(adapter_folder / "adapter_model.safetensors");
}

NumberType InitialWeights::base_type() const {
  std::set<NumberType> types;
  for (const std::string& name : base_.names())
    if (!is_derived(name)) types.insert(base_.type(name));
  return types.size() == 1 ? *types.begin() : NumberType::fp32;
}

std::string InitialWeights::name_in_files(const Job& job, const Tensor& tensor) const {
  const bool is_tied = job.model.tied_embeddings && &tensor == &job.parameters[job.parameters.embedding];
  return is_tied && !base_.contains(tensor.name) && base_.contains(head_name(job)) ? head_name(job) : tensor.name;
}

void InitialWeights::check_tied_copy(const Job& job) const {
  const Tensor& embedding = job.parameters[job.parameters.embedding];
  const auto middle_row = [&](const std::string& name) {
    std::vector<float> row(static_cast<size_t>(embedding.columns()));
    base_.read(name, embedding.rows() / 2 * embedding.columns(), std::as_writable_bytes(std::span(row)),
               NumberType::fp32);
    return row;
  };
  if (base_.shape(head_name(job)) != embedding.shape ||
      middle_row(head_name(job)) != middle_row(name_in_files(job, embedding)))
    throw InputError("{}: config.json ties the embeddings, but {} differs from {}. Set tie_word_embeddings to false.",
                     text_of(model_folder_), head_name(job), embedding.name);
}

void InitialWeights::check(const Job& job) const {
  const std::vector<std::string> names = base_.names();
  std::set<std::string> unused(names.begin(), names.end());
  for (const Segment& segment : job.parameters.segments) {
    for (const Tensor& tensor : segment.tensors) {
      const bool is_base = tensor.role == Tensor::Role::base;
      if (!is_base && !adapter_) continue;
      const std::string name = name_in_files(job, tensor);
      const Shape& found = (is_base ? base_ : *adapter_).shape(name);
      if (found != tensor.shape)
        throw InputError("{}: {} has the shape {}, and the configs call for {}. Use files that belong together.",
                         text_of(is_base ? model_folder_ : adapter_folder_), name, format_shape(found),
                         format_shape(tensor.shape));
      unused.erase(name);
    }
  }
  if (job.model.tied_embeddings && unused.erase(head_name(job)) > 0) check_tied_copy(job);
  std::erase_if(unused, is_derived);
  if (!unused.empty())
    throw InputError(
        "{}: the weights hold {}, which the model in config.json has no place for. Use files that belong together.",
        text_of(model_folder_), *unused.begin());
}

void InitialWeights::read(const Job& job, const Tensor& tensor, int64_t first, std::span<float> into) const {
  if (tensor.role == Tensor::Role::base || adapter_) {
    const WeightFiles& files = tensor.role == Tensor::Role::base ? base_ : *adapter_;
    files.read(name_in_files(job, tensor), first, std::as_writable_bytes(into), NumberType::fp32);
  } else if (tensor.role == Tensor::Role::lora_b) {
    std::ranges::fill(into, 0.0F);
  } else {
    // PEFT's distribution for A, which is torch.nn.Linear's.
    const float bound = 1 / std::sqrt(static_cast<float>(tensor.columns()));
    const uint64_t key = mix(static_cast<uint64_t>(job.config.seed), checksum(tensor.name));
    for (size_t index = 0; index < into.size(); ++index)
      into[index] = bound * (2 * uniform(key, static_cast<uint64_t>(first) + index) - 1);
  }
}

}  // namespace ballast
