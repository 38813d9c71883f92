#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "io/files.h"
#include "io/run/tensorboard.h"

namespace ballast {

// A supervised run has none of these, and a batch of KTO's may lack one kind of answer.
struct RewardMetrics {
  std::optional<double> accuracy, chosen, rejected;
};

using NamedLosses = std::vector<std::pair<std::string, double>>;

struct StepMetrics {
  int64_t step;
  double epoch;
  double loss;
  double token_accuracy;
  double grad_norm;
  double learning_rate;
  int64_t tokens;
  double step_seconds;
  int world_size;
  std::optional<double> loss_scale;
  double save_wait_seconds = 0;
  double model_flops = 0;
  std::optional<double> router_loss, busiest_expert_share;
  RewardMetrics rewards;
};

// A run's metrics.jsonl, and its copy for TensorBoard. Each line is written at once; or, on a full disk, as soon as
// there is room. Thread-safe.
class MetricsFile {
 public:
  // Drops what an earlier launch wrote after `resumed_step`, so that each step stands once. 0 drops everything.
  // That step's evaluation goes too if it is owed.
  MetricsFile(const fs::path& run_folder, int64_t resumed_step, bool for_tensorboard, bool owes_evaluation = false);

  void add_step(const StepMetrics& metrics);
  // `set_losses` has the loss of each of test_datasets, by its name.
  void add_evaluation(int64_t step, double loss, const RewardMetrics& rewards = {}, const NamedLosses& set_losses = {});
  void sync();  // throws Failure unless all the lines so far are on the disk

 private:
  void add(Json line);
  void flush();

  File file_;
  std::optional<EventFile> events_;
  std::mutex mutex_;
  int64_t written_bytes_;
  std::string unwritten_;
  bool failing_ = false;
};

// Calls `take` with each whole line of a run's metrics.jsonl, if it has one.
void for_metrics(const fs::path& run_folder, const std::function<void(const Json&)>& take);

// The last lines of steps in a run's metrics.jsonl, with their step, loss, time and ranks. None if there is no file.
std::vector<StepMetrics> read_last_steps(const fs::path& run_folder);

struct EvaluationLosses {
  double last;
  double best;
  int64_t best_step;
};

// From a run's metrics.jsonl. Empty if the run has no evaluation with a finite loss.
std::optional<EvaluationLosses> read_evaluation_losses(const fs::path& run_folder);

struct RankSummary {
  int64_t planned_device_bytes;
  int64_t peak_device_bytes;
  int64_t planned_host_bytes;
  int64_t peak_host_bytes;
  int64_t touched_device_bytes;  // -1 if the device can't tell
};

struct RunSummary {
  std::string status;
  int64_t steps = 0;
  std::vector<RankSummary> ranks;
  std::string error;
};

void write_summary(const fs::path& run_folder, const RunSummary& summary);
void remove_summary(const fs::path& run_folder);

}  // namespace ballast
