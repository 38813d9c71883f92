#pragma once

#include "launcher/supervisor/host_pool.h"
#include "launcher/supervisor/monitor.h"

namespace ballast {

// One launch of the ranks: feeds their reports to a monitor, shows their messages, and keeps a log for each.
class Attempt {
 public:
  Attempt(const Config& config, const Starter& starter, HostPool& pool, Placement placement,
          const orders::ForShepherd& orders);

  // Waits briefly for reports, and takes them in.
  std::optional<Verdict> listen();

  void ask_to_stop();
  // Signals srun or mpirun to end. Only the destructor waits for it.
  void terminate() { step_->process().terminate(); }
  bool is_gone();

  const Monitor& monitor() const { return monitor_; }
  const Placement& placement() const { return placement_; }

 private:
  std::string note(const reports::Received& received);
  void write_logs(const std::map<int, std::string>& lines) const;

  fs::path log_folder_;
  std::string launcher_;
  HostPool& pool_;
  Placement placement_;
  std::vector<std::string> hosts_of_ranks_;
  std::vector<reports::Beat> logged_beats_;
  Monitor monitor_;
  reports::Decoder decoder_;
  std::unique_ptr<Step> step_;
  Stopwatch since_listened_;
  std::optional<Stopwatch> since_asked_to_stop_;
};

}  // namespace ballast
