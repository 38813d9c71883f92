// `ballast generate`: a model's answers to one prompt, or to a file of them.
#pragma once

#include "io/data/prompt.h"
#include "trainer/inference/sampling.h"
#include "trainer/inference/trained_model.h"

namespace ballast {

struct GenerationRequest {
  ModelChoice model;
  std::string prompt;  // it is empty if there is a file of `prompts`
  fs::path prompts;
  fs::path output;  // empty is standard output
  PromptStyle style;
  Sampling sampling;
  int64_t max_tokens = 0;
  Auto<int64_t> batch_size;  // the answers that each rank works on at once
  bool shows_ids = false;
};

// Collective. The ranks share the prompts, and the model too if it is too large for one. The first writes the answers.
void generate(const World& world, const GenerationRequest& request);

}  // namespace ballast
