#pragma once

#include <deque>

#include "io/config/config.h"
#include "launcher/common/reports.h"

namespace ballast {

// How a launch ended.
struct Verdict {
  enum class Kind {
    finished,    // all ranks agree: done, stopped, or an error that they share
    rank_error,  // one rank's own
    apart,       // MPI made each rank a world of its own
    crash,       // of a rank, or of srun or mpirun
    out_of_memory,
    stall,
    interference,  // a rank was killed or suspended from outside, or its host fell silent
    cut_short,     // by the supervisor, with nothing to save or no time to
  };

  bool is_failure() const { return status != ExitStatus::done && status != ExitStatus::stopped; }

  Kind kind;
  ExitStatus status = ExitStatus::failed;
  std::string cause;
  std::string host;        // that is to blame, if one is
  std::string last_words;  // the output that may explain it, on lines of their own
};

// Judges one launch from its reports. Time passes only by `pass`, so that the supervisor's own delays, on a slow file
// system or in a suspended job, aren't held against a rank.
class Monitor {
 public:
  Monitor(const std::vector<std::string>& hosts_of_ranks, const LaunchConfig& config);

  void hear(const reports::Received& received);
  void hear_of_end(std::string how);  // of srun or mpirun, after all its output
  void pass(double seconds);

  std::optional<Verdict> verdict() const;

  Phase furthest_phase() const { return furthest_phase_; }
  bool has_trained() const { return furthest_phase_ >= Phase::training; }
  int64_t step() const { return step_; }
  int64_t total_steps() const { return total_steps_; }
  int signal() const { return signal_; }  // that asked a rank to stop
  // Whether a rank has had a stop signal at a time when the ranks don't act on one: before training, or while they
  // finish. The signal counts only after a few seconds, because a launcher that ends a broken job also signals the
  // ranks, and then kills them.
  bool has_unheeded_signal() const;
  double seconds_finishing() const { return finishing_at_ ? now_ - *finishing_at_ : 0; }
  bool have_all_exited() const;
  // How long a stop may take. It allows for the slowest step so far (a batch of an evaluation is shorter), for a save
  // that may be under way, and for one more save.
  double seconds_to_stop() const { return 1.5 * (slowest_step_ + 2 * slowest_save_); }

 private:
  struct Rank {
    std::string host;
    std::optional<double> heard_at;  // from its shepherd
    double beat_at = 0;
    std::optional<double> suspended_at;
    reports::Beat beat;
    std::optional<reports::Result> result;
    std::optional<reports::Exit> exit;
    double ended_at = 0;
    std::deque<std::string> output;
  };

  void hear_beat(Rank& rank, const reports::Beat& beat);
  std::string name_of(const Rank& rank) const;
  Verdict blame(const Rank& rank, Verdict::Kind kind, std::string_view what) const;
  std::optional<Verdict> find_silence() const;
  Verdict explain_end() const;
  std::pair<int64_t, int64_t> place_of(const Rank& rank) const;
  double stall_limit(Phase phase) const;
  std::optional<Verdict> find_stall() const;

  std::vector<Rank> ranks_;
  Auto<double> stall_seconds_;
  double silence_seconds_;
  double now_ = 0;
  double progress_at_ = 0;
  double step_at_ = 0;
  double slowest_step_ = 0;
  double slowest_save_ = 0;
  std::optional<double> first_end_at_;
  std::optional<double> trouble_at_;
  std::optional<double> signal_at_;
  std::optional<double> finishing_at_;
  std::string launcher_end_;
  std::deque<std::string> launcher_output_;
  Phase furthest_phase_ = Phase::starting;
  int64_t step_ = 0;
  int64_t total_steps_ = 0;
  int signal_ = 0;
};

}  // namespace ballast
