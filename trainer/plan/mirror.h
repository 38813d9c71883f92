#pragma once

#include "trainer/plan/plan.h"

namespace ballast {

// The mirror is a copy of the run's state in the nodes' shared memory, from which the run can resume after a failure.
// Returns the bytes that the mirror takes on each node, which holds its own state and that of the node before it, for
// two steps at once. The result is empty if the config wants no mirror, or if a node lacks the room beside the plan's
// buffers.
std::vector<int64_t> mirror_bytes(const Job& job, const Plan& plan);

}  // namespace ballast
