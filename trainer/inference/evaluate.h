// `ballast eval`: a model's loss on each of several data sets.
#pragma once

#include "trainer/inference/trained_model.h"

namespace ballast {

// The means are over the tokens that training would count.
struct SetLoss {
  std::string name;
  double loss;
  double token_accuracy;
  int64_t tokens;
  int64_t samples;
};

// Collective. Each of the `files` is read as the run's first data set is. Without any, the run's own evaluation sets
// are used.
std::vector<SetLoss> evaluate(const World& world, const ModelChoice& choice, const std::vector<std::string>& files);

std::string losses_table(const std::vector<SetLoss>& losses);
std::string losses_json(const std::vector<SetLoss>& losses);

}  // namespace ballast
