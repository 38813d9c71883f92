#pragma once

#include <cstdint>
#include <vector>

#include "io/files.h"

// What this process can see of the machine that it runs on.
namespace ballast {

// The bytes of host memory that this process may use. That is the least of the memory available now, the limits of the
// process's cgroup and its ancestors, and what Slurm gave the job. `root` is the folder that holds proc/ and sys/.
int64_t usable_host_memory(const fs::path& root = "/");

int64_t peak_resident_bytes();

// The CPUs in the process's affinity mask, in ascending order.
std::vector<int> allowed_cpus();

// How many threads a rank should run on `cpus`. Each CPU is divided equally among the node's ranks that may use it.
// `cpus_of_node_ranks` has the sorted CPUs of each of those ranks, this one included. OMP_NUM_THREADS overrides the
// count.
int thread_count(const std::vector<int>& cpus, const std::vector<std::vector<int>>& cpus_of_node_ranks);

// Whether this process is meant to use GPUs, judging by CUDA_VISIBLE_DEVICES, or else by Slurm's allocation, or outside
// Slurm by the presence of NVIDIA's driver.
bool was_given_gpus();

}  // namespace ballast
