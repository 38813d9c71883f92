// The arithmetic of the preference objectives, as docs/preferences.md defines them.
#pragma once

#include "io/config/config.h"
#include "io/run/metrics.h"
#include "trainer/step/objective.h"

namespace ballast {

// What the loss needs to know of a sample, beside its Score.
struct Judged {
  bool is_good;
  double prompt_labels;
  double answer_labels;
  double reference;  // the reference's score of the answer; 0 if the objective has none
};

// Sums over a batch, or over several.
struct Rewards {
  void add(const Rewards& other);
  RewardMetrics means() const;

  double good = 0, good_count = 0;
  double bad = 0, bad_count = 0;
  double right = 0, verdicts = 0;  // a verdict is a pair, or one of KTO's answers
};

class PreferenceLoss final : public Objective {
 public:
  struct Outcome {
    double loss = 0;
    Rewards rewards;
    std::vector<Score> slopes;
  };

  // Unless the objective is KTO, each chosen sample is followed by its rejected one. `baseline` is KTO's.
  PreferenceLoss(const Config& config, std::vector<Judged> samples, double baseline);

  Outcome of(std::span<const Score> scores) const;
  std::vector<Score> slopes(std::span<const Score> scores) const override { return of(scores).slopes; }

 private:
  void add_pairs(std::span<const Score> scores, Outcome& outcome) const;
  void add_single_answers(std::span<const Score> scores, Outcome& outcome) const;
  void add_supervised_term(std::span<const Score> scores, double weight, Outcome& outcome) const;

  Preference kind_;
  PreferenceConfig settings_;
  double beta_;
  std::vector<Judged> samples_;
  double baseline_;
};

}  // namespace ballast
