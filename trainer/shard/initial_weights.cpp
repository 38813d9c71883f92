#include "trainer/shard/initial_weights.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "io/error.h"
#include "io/hash.h"
#include "io/random.h"
#include "trainer/model/adapter.h"

namespace ballast {

InitialWeights::InitialWeights(const ModelSources& sources, const Architecture& model, const Config& config)
    : model_folder_(sources.model),
      adapter_folder_(sources.adapter),
      base_(WeightFiles::of_model(sources.model), model,
            model.vocab_size() > model.stored_vocab_size() ? model.vocab_size() : 0, rows_to_reset(model, config)) {
  if (adapter_folder_.empty()) return;
  const std::vector<int32_t> reset_rows = adapter_rows_to_reset(model, config, adapter_folder_);
  adapter_.emplace(WeightFiles::of_file(adapter_weights_file(adapter_folder_)), model,
                   reset_rows.empty() ? 0 : model.vocab_size(), reset_rows);
  std::vector<std::string> parameters;
  for (const auto& [name, rank] : adapted_parameters(model, config)) parameters.push_back(name);
  for (const std::string& name : parameters)
    for (const char half : {'A', 'B'})
      peft_names_[lora_tensor(own_module_of(name), half)] = lora_tensor(peft_module_of(name, parameters), half);
}

NumberType InitialWeights::base_type(const Architecture& model) const {
  const bool counts_vectors = !model.uses_mixing_kernels();
  std::set<NumberType> types;
  for (const std::string& name : base().names())
    if (!is_derived(name) && (counts_vectors || base().shape(name).size() > 1)) types.insert(base().type(name));
  return types.size() == 1 ? *types.begin() : NumberType::fp32;
}

int64_t InitialWeights::other_models_bytes(const Architecture& model) const {
  int64_t bytes = 0;
  for (const std::string& name : base().names())
    if (model.passes_through(name)) bytes += element_count(base().shape(name)) * size_of(base().type(name));
  return bytes;
}

std::string InitialWeights::name_in_base(const Job& job, const Tensor& tensor) const {
  if (tensor.is_adapter() || !tensor.origin.empty()) return "";
  return stored_name(job,
                     tensor.whole.name.substr(tensor.role == Tensor::Role::saved_module ? saved_tensor("").size() : 0));
}

std::string InitialWeights::stored_name(const Job& job, const std::string& name) const {
  std::string stored = base_.stored_name(name);
  const std::string embedding = base_.stored_name(job.model.embedding_module() + ".weight");
  if (!job.model.design().tied_embeddings || (stored != embedding && stored != head_name(job))) return stored;
  return !base_.contains(embedding) && base_.contains(head_name(job)) ? head_name(job) : embedding;
}

bool InitialWeights::is_in_adapter(const Tensor& tensor) const {
  if (!adapter_ || tensor.role == Tensor::Role::base) return false;
  const bool may_be_new = tensor.role == Tensor::Role::saved_module || tensor.role == Tensor::Role::token_rows;
  return !may_be_new || adapter_->files().contains(tensor.name);
}

StoredPart InitialWeights::in_adapter(const Tensor& tensor) const {
  const auto& [name, shape, first] = tensor.whole;
  if (shape.size() != 3) return {name, shape};
  return {peft_names_.at(name), tensor.role == Tensor::Role::lora_a ? Shape{shape[0] * shape[1], shape[2]}
                                                                    : Shape{shape[1], shape[2] * shape[0]}};
}

void InitialWeights::check_tied_copy(const Job& job) const {
  const Tensor& embedding = job.parameters[job.parameters.parts.front().tensors.front().base];
  const auto middle_row = [&](const std::string& name) {
    std::vector<float> row(static_cast<size_t>(embedding.columns()));
    base_.read(name, embedding.rows() / 2 * embedding.columns(), row);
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
      const auto check_shape = [&](const BaseWeights& files, const fs::path& folder, const StoredPart& wanted) {
        const auto& [name, shape] = wanted;
        if (files.shape(name) != shape)
          throw InputError("{}: {} has the shape {}, and the configs call for {}. Use files that belong together.",
                           text_of(folder), name, format_shape(files.shape(name)), format_shape(shape));
      };
      const std::string name = name_in_base(job, tensor);
      if (!name.empty()) check_shape(base_, model_folder_, {name, tensor.whole.shape});
      if (is_in_adapter(tensor)) check_shape(*adapter_, adapter_folder_, in_adapter(tensor));
      unused.erase(name);
    }
  }
  if (job.model.design().tied_embeddings && unused.erase(head_name(job)) > 0) check_tied_copy(job);
  std::erase_if(unused, [&](const std::string& name) { return is_derived(name) || job.model.passes_through(name); });
  if (!unused.empty())
    throw InputError(
        "{}: the weights hold {}, which the model in config.json has no place for. Use files that belong together.",
        text_of(model_folder_), *unused.begin());
}

void InitialWeights::read(const Job& job, const Tensor& tensor, int64_t first, std::span<float> into) const {
  first += tensor.whole.first;
  if (is_in_adapter(tensor) && tensor.role == Tensor::Role::lora_b && tensor.shape.size() == 3) {
    experts_b_->read(adapter_->files(), in_adapter(tensor).name, tensor.whole.shape, first, into);
  } else if (is_in_adapter(tensor)) {
    adapter_->read(in_adapter(tensor).name, first, into);
  } else if (const std::string name = name_in_base(job, tensor); !name.empty()) {
    base_.read(name, first, into);
  } else if (tensor.role == Tensor::Role::token_rows) {
    for (int64_t count = 0; !into.empty(); first += count, into = into.subspan(count)) {
      const int64_t column = first % tensor.columns();
      count = std::min(std::ssize(into), tensor.columns() - column);
      base_.read(stored_name(job, tensor.origin), tensor.ids[first / tensor.columns()] * tensor.columns() + column,
                 into.first(count));
    }
  } else if (tensor.role == Tensor::Role::lora_b) {
    std::ranges::fill(into, 0.0F);
  } else {
    // PEFT's distribution for A, which is torch.nn.Linear's.
    const float bound = 1 / std::sqrt(static_cast<float>(tensor.columns()));
    const uint64_t key = mix(static_cast<uint64_t>(job.config.seed), checksum(tensor.whole.name));
    for (size_t index = 0; index < into.size(); ++index)
      into[index] = bound * (2 * uniform(key, static_cast<uint64_t>(first) + index) - 1);
  }
}

}  // namespace ballast
