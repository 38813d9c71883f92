#pragma once

#include <array>
#include <csignal>

namespace ballast {

// Each asks for a checkpoint and a stop.
constexpr std::array stop_signals{SIGINT, SIGTERM, SIGUSR1, SIGUSR2};

// `how` is SIG_BLOCK or SIG_UNBLOCK. A signal that is blocked before an exec waits for the next program's handler.
inline void mask_stop_signals(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : stop_signals) sigaddset(&signals, number);
  sigprocmask(how, &signals, nullptr);
}

inline void on_stop_signals(void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  for (const int number : stop_signals) sigaction(number, &action, nullptr);
  mask_stop_signals(SIG_UNBLOCK);
}

}  // namespace ballast
