#pragma once

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace ballast {

// MPI's own waits spin, which would take a core from a rank, or a thread, that has work to do. This one sleeps, for
// longer the longer it has waited. After it, a collective finds every rank ready.
inline void meet(MPI_Comm ranks) {
  using namespace std::chrono_literals;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(ranks, &request);
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0;;) {
    for (int poll = 0; poll < 8 && done == 0; ++poll) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    if (done != 0) return;
    const auto waited = std::chrono::steady_clock::now() - start;
    std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(waited / 16, 20us, 20ms));
  }
}

}  // namespace ballast
