// Gives each batch of a preference run its loss, and finds the reference's scores that those need.
#pragma once

#include "trainer/preference/losses.h"
#include "trainer/preference/reference_scores.h"
#include "trainer/step/passes.h"

namespace ballast {

// Its calls are collective.
class Preferences {
 public:
  Preferences(const Job& job, Passes& passes) : job_(job), passes_(passes) {}

  // While the model is still the reference: its scores of the rows' answers, each with its slot.
  std::vector<std::pair<int64_t, double>> score_for_reference(const Split& data, const std::vector<Row>& rows);
  void use(const ReferenceScores& reference) { reference_ = &reference; }

  // It labels the chosen samples' prompts too, if the objective trains those. For KTO it takes a forward pass.
  PreferenceLoss loss_for(const Split& data, std::vector<Row>& rows);

 private:
  std::vector<Score> score_mismatched(const Split& data, const std::vector<Row>& rows);

  const Job& job_;
  Passes& passes_;
  const ReferenceScores* reference_ = nullptr;  // null if the objective has none
};

}  // namespace ballast
