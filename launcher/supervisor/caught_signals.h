#pragma once

// The signals that ask `ballast launch` to stop.
namespace ballast {

void catch_stop_signals();
// Returns the last stop signal since the previous call, or 0. SIGUSR1 and SIGUSR2 never replace an earlier signal.
int take_signal();
int count_of_interrupts();

}  // namespace ballast
