#pragma once

#include <deque>
#include <span>
#include <vector>

#include "trainer/plan/plan.h"

namespace ballast {

// How a batch's rows are dealt to the ranks. A step runs in waves, each a forward and backward pass over as many rows
// as memory holds, and every rank spreads its rows evenly over the waves. Here and in the Balancer, a group of ranks
// that share their rows counts as one rank.
struct RowSplit {
  std::vector<double> shares;  // each rank gets rows in proportion to its share
  int64_t waves;
};

// Moves rows from slow ranks to fast ones during a run. The planned buffers don't grow, so a step runs more waves if a
// rank gets more rows than its buffers hold. Every rank has a Balancer, and all reach the same split from the same
// speeds.
class Balancer {
 public:
  // `capacities` are the rows that each rank's buffers hold in one wave.
  Balancer(RowSplit planned, std::vector<int64_t> capacities, int64_t batch_rows);
  static Balancer of(const Job& job, const Plan& plan);

  const RowSplit& split() const { return split_; }

  // Takes each rank's speed in one step, with 0 for a rank that had nothing to do. Returns whether the split has
  // changed.
  bool observe(std::span<const double> speeds);

 private:
  RowSplit best_split(std::span<const double> speeds) const;
  double seconds_of(const RowSplit& split, std::span<const double> speeds) const;

  RowSplit split_;
  std::vector<int64_t> capacities_;
  int64_t batch_rows_;
  int64_t planned_waves_;
  std::deque<std::vector<double>> recent_;  // the ranks' speeds in each of the last few steps
};

}  // namespace ballast
