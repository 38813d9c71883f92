#pragma once

#include "trainer/comm/survey.h"
#include "trainer/inference/trained_model.h"
#include "trainer/step/passes.h"

namespace ballast {

// A model whose weights lie on the ranks as its memory plan says, ready to run forward.
class LoadedModel {
 public:
  // Collective. It refuses a job that doesn't fit, and gives `remedy` as one way to make it fit.
  LoadedModel(const World& world, Survey survey, TrainedModel& source, Job job, std::string_view remedy);

  const Job& job() const { return job_; }
  Passes& passes() { return *passes_; }

 private:
  Job job_;
  Plan plan_;
  Balancer balancer_;
  std::unique_ptr<Device> device_;
  std::optional<RankState> rank_;
  std::optional<Passes> passes_;
};

}  // namespace ballast
