#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace ballast {

// A wait that spun would take a core from a rank, or a thread, that has work to do. This one sleeps, for longer the
// longer it has waited.
template <typename Condition>
void poll_until(const Condition& is_done) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    for (int poll = 0; poll < 8; ++poll)
      if (is_done()) return;
    const auto waited = std::chrono::steady_clock::now() - start;
    std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(waited / 64, 20us, waited < 10s ? 1ms : 20ms));
  }
}

}  // namespace ballast
