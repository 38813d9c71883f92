#pragma once

#include <span>
#include <vector>

namespace ballast {

// The sums of the log-probabilities of a sample's labelled tokens, before the sample's answer and within it.
struct Score {
  double prompt = 0;
  double answer = 0;
};

// A loss that depends on the scores of whole samples, as in preference training. The trainer then runs the model's head
// twice: once for the scores, and once for the gradient. Supervised training has no Objective, and runs the head once.
class Objective {
 public:
  virtual ~Objective() = default;

  // The loss's derivative with respect to each of the batch's scores. A batch may be computed a few rows at a time, and
  // this is called each time, before later rows have their scores. So a sample's slope may depend only on the samples
  // of its own row.
  virtual std::vector<Score> slopes(std::span<const Score> scores) const = 0;
};

}  // namespace ballast
