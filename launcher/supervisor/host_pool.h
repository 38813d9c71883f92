#pragma once

#include <functional>
#include <list>

#include "launcher/supervisor/starter.h"

namespace ballast {

// Where a run's hosts come from.
struct HostSource {
  std::vector<Host> hosts;
  fs::path hostfile;                 // read again whenever it changes
  std::optional<int> ranks;          // in all
  std::optional<DeviceKind> device;  // if empty, CUDA where a host was given GPUs, and else the CPU
  bool prefers_gpus = false;         // on CUDA, a host's GPUs count before its `tasks`
  std::string slurm_job;             // whose nodes they are
};

// The hosts that a run may use. The pool learns which of them answer by starting a probe (helper::probe) on each, in
// the way that ranks are started.
class HostPool {
 public:
  HostPool(HostSource source, Starter& starter, orders::ForProbe questions);

  // Probes all hosts, and waits for them while `may_wait` is true. Once `enough` have answered, a slow host gets only a
  // short time more.
  void ask_all(size_t enough, const std::function<bool()>& may_wait);
  // Doesn't wait. Follows the hostfile, and now and then asks the hosts that are missing.
  void tend();

  // Sets the nodes that the run's other jobs offer. A node that is no longer offered is withdrawn: it gets no ranks,
  // but is still asked for its part of the mirror.
  void offer(const std::vector<Host>& hosts);
  void forget_withdrawn();
  bool has_withdrawn(const Placement& placement) const;
  bool misses_offered_host() const;
  // What srun said, if it has twice refused a step on that node of another job. Empty if the node may only be dead.
  std::string refusal_of(const std::string& host) const;

  // Remembers processes of a launch on that host, so that the host's next probe kills any that are still alive.
  void note_processes(const std::string& host, const std::vector<reports::Identity>& processes);
  void forget_processes();
  void shun(const std::string& host);  // gives the host no ranks until the hostfile changes

  DeviceKind device() const { return source_.device.value_or(DeviceKind::cpu); }
  std::vector<Host> answering() const;  // also those that get no ranks
  Placement placement() const;
  // The placement that the run would have had at the start, if every host had answered.
  const Placement& first_request() const { return first_request_; }
  bool is_up(const std::string& host) const;
  bool is_shunned(const std::string& host) const;
  std::optional<reports::Findings> findings_of(const std::string& host) const;
  Environment network_settings() const;          // for the ranks
  bool is_asking_new_host() const;               // so the placement may be about to change again
  std::string absences() const;                  // a line for each host that is missing, with the reason
  std::vector<std::string> blind_hosts() const;  // that can't see the run's folder

 private:
  struct Member {
    Host host;
    std::optional<reports::Findings> findings;  // while it answers
    std::string trouble;
    bool is_shunned = false;
    bool is_withdrawn = false;
    int refusals = 0;
    std::vector<reports::Identity> leftovers;
    std::unique_ptr<Step> probe;
    reports::Decoder decoder;
    Stopwatch since_asked;
    bool has_greeted = false;
    double greeting_seconds = 0;  // how long its latest greeting took to arrive
    int losses = 0;
    bool is_new = false;
    bool is_due = false;  // to be asked, when there is room for another probe
    int most_gpus = 0;

    bool has_lost_gpu() const { return findings && findings->gpus < most_gpus; }
    bool is_up() const {
      return findings && findings->sees_run_folder && !has_lost_gpu() && !is_shunned && !is_withdrawn;
    }
  };

  const Member* find(const std::string& host) const;
  void ask(Member& member);
  void start_probes();
  void listen(Member& member, double patience);
  void take_findings(Member& member, reports::Findings findings);
  double slowest_greeting() const;
  void dismiss_probe(Member& member);
  void follow_hostfile();
  void ask_again_if_due(Member& member);
  void settle_request();
  int slots_of(const Host& host, const reports::Findings& findings) const;

  HostSource source_;
  Starter& starter_;
  orders::ForProbe questions_;
  std::vector<Member> members_;
  std::list<std::unique_ptr<Step>> dismissed_;
  Placement first_request_;
  int oversubscription_ = 1;
  std::string hostfile_state_;
  Stopwatch since_read_;
};

}  // namespace ballast
