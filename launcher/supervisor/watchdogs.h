#pragma once

#include <list>

#include "launcher/supervisor/starter.h"

namespace ballast {

// Keeps a watchdog (helper::watchdog) running on each node of a batch job, or on some nodes of each group of a large
// job. If the supervisor dies, any watchdog that survives can pass the run on to another job.
class Watchdogs {
 public:
  struct News {
    int signal = 0;          // that Slurm has sent to the job's steps
    bool has_ended = false;  // a watchdog's step has ended, so the job may have changed
  };

  Watchdogs(slurm::Allocation allocation, orders::ForWatchdog orders);
  Watchdogs(const Watchdogs&) = delete;
  Watchdogs& operator=(const Watchdogs&) = delete;
  ~Watchdogs();  // dismisses them

  // Doesn't wait. `is_in_job` says whether a node whose watchdog has ended is to get another.
  News tend(const std::function<bool(const std::string&)>& is_in_job);

 private:
  struct Post {
    Host node;
    std::optional<Process> process;
    reports::Decoder decoder;
    Stopwatch since_ended;
    int starts = 0;
  };

  static void listen(Post& post, News& news);

  slurm::Allocation allocation_;
  orders::ForWatchdog orders_;
  std::list<Post> posts_;
  Stopwatch since_beat_;
};

}  // namespace ballast
