#pragma once

#include <mpi.h>

#include "trainer/device/polling.h"

namespace ballast {

// MPI's own waits spin. After this one, a collective finds every rank ready.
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
