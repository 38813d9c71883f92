#pragma once

#include <mpi.h>

#include "trainer/device/polling.h"

namespace ballast {

// A barrier that sleeps, where MPI's own waits spin. A collective that follows it finds every rank ready.
inline void meet(MPI_Comm ranks) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(ranks, &request);
  poll_until([&] {
    int done = 0;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  });
}

}  // namespace ballast
