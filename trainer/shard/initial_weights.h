#pragma once

#include <optional>

#include "trainer/model/base_weights.h"
#include "trainer/model/parameter_adapters.h"
#include "trainer/model/sources.h"
#include "trainer/plan/job.h"

namespace ballast {

// The weights that a run starts from: the base model's, and adapters that are read or drawn.
class InitialWeights {
 public:
  InitialWeights(const ModelSources& sources, const Architecture& model, const Config& config);

  const WeightFiles& base() const { return base_.files(); }
  int64_t file_layout() const { return base_.layout(); }
  // The narrowest type that holds all of the base model's weights exactly, whatever config.json says.
  // The vectors of mixtures and hybrids don't count, as a few are often fp32 and the plan gives them all room for that.
  NumberType base_type(const Architecture& model) const;
  int64_t other_models_bytes(const Architecture& model) const;

  bool has_adapter() const { return adapter_.has_value(); }

  // Refuses files with a tensor that is missing, has another shape, or would be left out of the model.
  void check(const Job& job) const;

  void read(const Job& job, const Tensor& tensor, int64_t first, std::span<float> into) const;

 private:
  std::string name_in_base(const Job& job, const Tensor& tensor) const;  // empty for what only an adapter has
  std::string stored_name(const Job& job, const std::string& name) const;
  std::string head_name(const Job& job) const { return base_.stored_name(job.model.head_module() + ".weight"); }
  bool is_in_adapter(const Tensor& tensor) const;
  // What the adapter's file calls a tensor, and its shape there.
  StoredPart in_adapter(const Tensor& tensor) const;
  void check_tied_copy(const Job& job) const;

  fs::path model_folder_;
  fs::path adapter_folder_;
  BaseWeights base_;
  std::optional<BaseWeights> adapter_;
  std::shared_ptr<ExpertsB> experts_b_ = std::make_shared<ExpertsB>();
  std::map<std::string, std::string> peft_names_;  // of the experts' adapters
};

}  // namespace ballast
