#include "launcher/rank/heartbeat.h"

#include <poll.h>
#include <unistd.h>

#include "io/threads.h"
#include "launcher/common/reports.h"

namespace ballast {
namespace {

void beat(int signal) {
  reports::send(0,
                reports::Beat{activity.phase, activity.step, activity.total_steps, activity.collectives, activity.work,
                              activity.save_seconds, signal, activity.node_collectives, activity.planned_step_seconds});
}

[[noreturn]] void keep_beating(std::atomic<int>& stop_signal) {
  for (bool was_greeted = false;; beat(stop_signal)) {
    pollfd input{STDIN_FILENO, POLLIN, 0};
    if (poll(&input, 1, static_cast<int>(1000 * reports::beat_seconds)) <= 0) continue;
    char signal = 0;
    if (read(STDIN_FILENO, &signal, 1) <= 0) {
      if (!was_greeted)
        reports::send(0, reports::Result{ExitStatus::bad_input,
                                         "cluster.rank_wrapper doesn't pass its standard input on to the rank, which "
                                         "is how it is told to stop. Add the option for that, such as -i."});
      std::_Exit(static_cast<int>(ExitStatus::failed));
    }
    was_greeted = true;
    int none = 0;
    stop_signal.compare_exchange_strong(none, signal);
  }
}

}  // namespace

void start_heartbeat(std::atomic<int>& stop_signal) {
  log::divert([&stop_signal](log::Level level, std::string_view text) {
    beat(stop_signal);  // so that the supervisor knows no less than its log shows
    if (level != log::Level::error) reports::send(0, reports::Message{level, std::string(text)});
  });
  // It outlasts MPI_Finalize, which can hang too.
  start_settled_thread([&stop_signal](const std::stop_token& /*stop*/) { keep_beating(stop_signal); }).detach();
}

}  // namespace ballast
