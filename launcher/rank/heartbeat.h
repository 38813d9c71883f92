#pragma once

#include <atomic>

namespace ballast {

// For a rank that a shepherd started. From now until the process ends, its messages and its activity go to stdout as
// reports, from a thread that touches no file. A byte on stdin counts as that signal. When stdin closes, the shepherd
// is gone, and the process ends.
void start_heartbeat(std::atomic<int>& stop_signal);

}  // namespace ballast
