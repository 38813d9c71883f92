#pragma once

#include <span>
#include <vector>

namespace ballast {

// The sums of the log-probabilities of a sample's labelled tokens: those before its answer, and those within it.
struct Score {
  double prompt = 0;
  double answer = 0;
};

// A loss that depends on whole samples' scores. Supervised training needs none, and so passes over the head only once.
class Objective {
 public:
  virtual ~Objective() = default;

  // The loss's derivative by each of the batch's scores. It is asked once for each wave, so the samples of a row may
  // depend only on each other.
  virtual std::vector<Score> slopes(std::span<const Score> scores) const = 0;
};

}  // namespace ballast
