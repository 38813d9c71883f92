#pragma once

#include "trainer/comm/gpu_links.h"

namespace ballast {

// The hardware that a job's ranks find themselves on.
struct Survey {
  // Collective. On CUDA it also gives each rank its GPU, opens it, and starts NCCL.
  Survey(const World& world, const Config& config);

  DeviceSetup setup_of(int rank, const Config& config) const;

  // Collective. Call it when the job can't start without its disks. If only some nodes lack one, their ranks throw and
  // the others wait to be ended, so that a supervisor blames those hosts and may go on without them. It returns only if
  // all nodes have a disk, or none has.
  void blame_lost_disks(const World& world) const;

  std::vector<std::string> disk_problems;  // for each rank, why offload.folder is unusable, or ""
  Hardware hardware;
  int own_gpu = 0;  // among those that this rank sees
  int64_t free_at_start = 0;
  GpuLinks links;
};

}  // namespace ballast
