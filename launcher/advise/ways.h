#pragma once

#include "launcher/advise/offers.h"
#include "trainer/model/architecture.h"

namespace ballast {

// One way to run a job, which has been planned and fits.
struct Way {
  int64_t gpus() const { return nodes.count * nodes.gpus; }
  double seconds() const { return step_seconds * static_cast<double>(steps); }
  double gpu_seconds() const { return seconds() * static_cast<double>(gpus()); }

  NodeGroup nodes;
  std::string settings;  // that the plan chose
  int64_t global_batch_size = 0;
  int64_t steps = 0;
  double step_seconds = 0;     // an estimate
  std::optional<double> wait;  // Slurm's guess, in seconds
  std::string refusal;         // Slurm's, if it wouldn't take the job
};

// A run's steps; or 1,000, for a config with neither max_steps nor data.
struct RunLength {
  bool is_known() const { return steps || rows; }

  std::optional<int64_t> steps;
  std::optional<int64_t> rows;  // in an epoch
};

// Up to three ways on an offer's nodes that Slurm accepts: on the fewest GPUs that fit, on the most that are worth
// having, and between those. The smallest that Slurm refuses follows them. If none fits, a sentence in `notes` says
// why.
std::vector<Way> ways_on(const Offer& offer, const Config& config, const Architecture& model, const RunLength& length,
                         std::vector<std::string>& notes);

// The way that ends soonest, with its wait; or, of those that end nearly as soon, the one with the fewest GPU-hours.
// Null if Slurm refuses all.
const Way* best_of(const std::vector<Way>& ways);

}  // namespace ballast
