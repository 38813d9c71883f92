#pragma once

#include "checkpoint/claim.h"
#include "launcher/growth/crew.h"
#include "launcher/supervisor/attempt.h"
#include "launcher/supervisor/rescue.h"
#include "launcher/supervisor/restart_policy.h"
#include "launcher/supervisor/slurm_job.h"

namespace ballast {

struct Assignment {
  Config config;
  HostSource hosts;
  std::optional<slurm::Allocation> allocation;
  bool fresh = false;
  bool profile = false;
  bool may_have_fewer_ranks = false;  // Slurm may have given fewer ranks than the config's lists have entries
  bool may_requeue = false;
  fs::path follow_up_script;
};

// Starts a run's ranks, and starts them again on the hosts that are left or have come, until the run is done, is
// stopped, can't go on, or is handed back to Slurm.
class Supervisor {
 public:
  // Claims the run's folder, or throws InputError. `membership` is for a job of a run that grows.
  Supervisor(Assignment assignment, SlurmJob& job, Membership* membership = nullptr);

  // Records how the run ended, and throws if it failed.
  ExitStatus run();
  bool is_deposed() const { return claim_.is_lost(); }

 private:
  // Why the ranks are to stop. A value overrides those listed before it. With `leave`, this job ends and the run goes
  // on in its other jobs.
  enum class Stop { none, resize, requeue, leave, for_good, at_once };

  static constexpr const char* stop_command = "`ballast stop`";

  void take_over_state();
  void find_hosts();
  ExitStatus launch_until_over();
  orders::ForShepherd next_orders(const Placement& placement);
  void end_ranks(Attempt& attempt, const Verdict& verdict);
  Verdict launch_once();
  void look_for_change(const Attempt& attempt);
  Verdict watch(Attempt& attempt);
  void note_progress(const Attempt& attempt, bool has_ended);
  bool have_hosts_changed(const Placement& used) const;

  // These are in stops.cpp.
  bool tend();
  void want_stop(Stop stop, std::string reason);
  void want_stop_for(int signal);
  void heed_signal_to_ranks(int signal);
  bool slurm_explains_term();
  void follow_slurm();
  void hand_over();
  std::optional<Verdict> cut_short(const Monitor& monitor, double seconds_since_stop) const;
  void finish_stop();

  // These are in growth.cpp.
  void take_over_crew();
  void meet_crew();
  void tend_hosts();
  void dismiss_unreachable_jobs();
  void give_back_idle_jobs();
  bool may_gather() const;
  void gather(const std::string& lack);
  bool turns_to_one_job(const Verdict& failure);
  void heed_cancellation(const std::string& reason);
  void leave_to_crew();

  // These are in mirror_uses.cpp.
  Rescue mirror_on(std::vector<Host> hosts);
  void rescue_mirror();
  void choose_way_to_stop();
  std::optional<checkpoint::MirrorRecord> relay_to(const Placement& placement);

  int64_t next_launch();
  fs::path newest_checkpoint() const;
  void recover_from(Verdict failure);
  bool is_too_few(const Verdict& failure) const;
  void restart_or_give_up(Verdict failure);
  bool turns_to_mpirun(const Verdict& failure);
  void count_failure(const std::string& cause, const std::string& last_words, double seconds_lived);
  bool has_enough_hosts();
  void record(Stage stage);
  void record_summary(ExitStatus status, const std::string& error);

  Assignment assignment_;
  Config& config_;
  checkpoint::Claim claim_;
  RunState state_;
  SlurmJob& job_;
  Membership* membership_;
  std::optional<Crew> crew_;
  Starter starter_;
  HostPool pool_;
  RestartPolicy policy_;
  std::list<Attempt> attempts_;  // the newest, and those whose launchers are slow to end
  fs::path first_checkpoint_;    // the newest when this job began
  Placement proven_;             // of the last launch that got to train
  Placement too_few_;            // the last placement that the run was found not to fit
  Stop stop_ = Stop::none;
  std::string stop_reason_;
  bool has_unexplained_term_ = false;  // a SIGTERM came while Slurm couldn't be asked why
  bool has_tried_handover_ = false;
  int64_t launches_ = 0;
  double seconds_to_stop_ = 0;            // the longest estimate of any launch's Monitor
  bool has_claimed_ = false;              // some launch has taken the run's folder, and removed its summary
  std::optional<ExitStatus> summarized_;  // the status that the last launch wrote to summary.json
  Stopwatch since_launch_;
  Stopwatch since_looked_;
  Stopwatch since_recorded_;
  std::optional<checkpoint::MirrorRecord> relay_;  // the mirror that the newest launch was to resume from
  bool has_ended_in_order_ = false;  // the newest launch didn't fail, so no rank still writes in its mirror
  bool is_relay_allowed_ = false;
  fs::path saved_before_relays_;
  std::optional<Stopwatch> since_relays_began_;

  std::string awaited_job_;  // the job that the run was queued for, if this one started in its place
  std::string successor_;
  Placement weighed_;  // the placement that was last checked for idle nodes
  std::map<std::string, Stopwatch> silent_jobs_;
  std::optional<Stopwatch> gathering_;
  std::optional<Stopwatch> since_regrouping_;
  std::string departure_;  // why a job left, if that caused the present change of hosts
  int failures_to_span_ = 0;
};

}  // namespace ballast
