#pragma once

#include <deque>
#include <span>
#include <vector>

#include "trainer/plan/plan.h"

namespace ballast {

// How a batch's rows are dealt. Each rank spreads its own evenly over the waves. Here, as in the Balancer, a group of
// ranks that share their rows counts as one rank.
struct RowSplit {
  std::vector<double> shares;
  int64_t waves;
};

// Moves rows from slow ranks to fast ones, within the planned buffers: a rank with more rows runs more waves. The same
// speeds give the same split on every rank.
class Balancer {
 public:
  // `capacities` are the rows that each rank's buffers hold in one wave.
  Balancer(RowSplit planned, std::vector<int64_t> capacities, int64_t batch_rows);
  static Balancer of(const Job& job, const Plan& plan);

  const RowSplit& split() const { return split_; }

  // Takes the speeds of one step, with 0 for a rank that had nothing to do. Returns whether the split has changed.
  bool observe(std::span<const double> speeds);

 private:
  RowSplit best_split(std::span<const double> speeds) const;
  double seconds_of(const RowSplit& split, std::span<const double> speeds) const;

  RowSplit split_;
  std::vector<int64_t> capacities_;
  int64_t batch_rows_;
  int64_t planned_waves_;
  std::deque<std::vector<double>> recent_;
};

}  // namespace ballast
