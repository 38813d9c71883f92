#include "trainer/shard/initial_weights.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "io/error.h"
#include "io/hash.h"
#include "io/model/adapter.h"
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

std::string InitialWeights::name_in_base(const Job& job, const Tensor& tensor) const {
  if (tensor.role == Tensor::Role::lora_a || tensor.role == Tensor::Role::lora_b) return "";
  std::string name = tensor.name.substr(tensor.role == Tensor::Role::saved_module ? saved_tensor("").size() : 0);
  const std::string embedding = job.model.embedding_module + ".weight";
  if (!job.model.tied_embeddings || (name != embedding && name != head_name(job))) return name;
  return !base_.contains(embedding) && base_.contains(head_name(job)) ? head_name(job) : embedding;
}

bool InitialWeights::is_in_adapter(const Tensor& tensor) const {
  if (!adapter_ || tensor.role == Tensor::Role::base) return false;
  return tensor.role != Tensor::Role::saved_module || adapter_->contains(tensor.name);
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
      middle_row(head_name(job)) != middle_row(name_in_base(job, embedding)))
    throw InputError("{}: config.json ties the embeddings, but {} differs from {}. Set tie_word_embeddings to false.",
                     text_of(model_folder_), head_name(job), embedding.name);
}

void InitialWeights::check(const Job& job) const {
  const std::vector<std::string> names = base_.names();
  std::set<std::string> unused(names.begin(), names.end());
  for (const Segment& segment : job.parameters.segments) {
    for (const Tensor& tensor : segment.tensors) {
      const auto check_shape = [&](const WeightFiles& files, const fs::path& folder, const std::string& name) {
        if (files.shape(name) != tensor.shape)
          throw InputError("{}: {} has the shape {}, and the configs call for {}. Use files that belong together.",
                           text_of(folder), name, format_shape(files.shape(name)), format_shape(tensor.shape));
      };
      const std::string name = name_in_base(job, tensor);
      if (!name.empty()) check_shape(base_, model_folder_, name);
      if (is_in_adapter(tensor)) check_shape(*adapter_, adapter_folder_, tensor.name);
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
  if (is_in_adapter(tensor)) {
    adapter_->read(tensor.name, first, std::as_writable_bytes(into), NumberType::fp32);
  } else if (const std::string name = name_in_base(job, tensor); !name.empty()) {
    base_.read(name, first, std::as_writable_bytes(into), NumberType::fp32);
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
