#pragma once

#include <atomic>
#include <memory>

#include "io/data/batches.h"
#include "io/progress.h"
#include "io/run/metrics.h"
#include "trainer/idle_stop.h"
#include "trainer/inputs.h"
#include "trainer/learner.h"
#include "trainer/optim/schedule.h"
#include "trainer/profile/profiler.h"
#include "trainer/saving/resume.h"
#include "trainer/saving/saver.h"

namespace ballast {

// A launch of `ballast train` on one rank: from checked inputs to final/. Its calls are collective.
class TrainingRun {
 public:
  // Plans, checks that the run in output_dir may be resumed, claims the folder, and allocates.
  TrainingRun(const World& world, LaunchRequest request, const std::atomic<int>& stop_signal);

  // Loads or resumes, and trains to the end, or until `stop_signal` is set on any rank or `ballast stop` asks.
  ExitStatus train();

  // For an error that isn't shared: records it, if this rank can, and asks nothing of the others.
  void record_failure(const std::string& error) const;

 private:
  void claim_folder();
  void keep_model_files(const fs::path& checkpoint);
  void record_launch(RunState state, bool fresh) const;
  void check_disk(int64_t step, bool fresh, const std::vector<fs::path>& spared);
  void announce() const;
  void open_device();
  std::optional<Resumed> take_relay();
  void load_initial(bool only_frozen);
  std::vector<int64_t> batches_without_reference();
  bool score_reference(const std::vector<int64_t>& batches);  // false if a stop has interrupted it
  bool start();                                               // likewise
  ExitStatus run_steps();
  bool must_stop();
  bool may_relay() const;
  double take_step(Progress& progress);  // returns the loss
  void watch_loss(double loss);
  bool evaluate();  // false if a stop has interrupted it
  bool make_up_evaluation();
  bool is_out_of_patience() const;
  void write_final() const;
  void summarize(const std::string& status, const std::string& error = {}) const;
  void try_to_write(const RunSummary& summary) const;

  const World& world_;
  LaunchRequest request_;
  const std::atomic<int>& stop_signal_;
  Inputs inputs_;
  const Job& job_;
  Plan plan_;
  Batches batches_;
  Schedule schedule_;
  checkpoint::Manifest manifest_;
  std::unique_ptr<checkpoint::RunFolder> folder_;  // these six on the first rank
  int64_t recovery_saves_kept_ = 0;
  fs::path chosen_start_;
  fs::path last_checkpoint_;
  std::optional<MetricsFile> metrics_;
  Stopwatch since_looked_;
  int64_t high_losses_ = 0;  // in a row
  std::unique_ptr<Device> device_;
  std::optional<profile::Profiler> profiler_;
  std::optional<RankState> rank_;
  std::optional<ReferenceScores> reference_;
  std::optional<Learner> learner_;
  std::optional<Saver> saver_;
  std::optional<IdleStop> idle_stop_;
};

}  // namespace ballast
