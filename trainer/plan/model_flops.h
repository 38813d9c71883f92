#pragma once

#include "trainer/plan/job.h"

namespace ballast {

// The arithmetic that training needs, without recomputation or padding. docs/performance.md gives the formula.
class ModelFlops {
 public:
  explicit ModelFlops(const Job& job);

  double of_sample(int64_t tokens) const;  // in the blocks
  double of_label() const { return each_label_; }

 private:
  double each_token_ = 0;
  double each_label_ = 0;
  double each_pair_;  // of a token and one that it attends to
  std::optional<int64_t> window_;
};

}  // namespace ballast
