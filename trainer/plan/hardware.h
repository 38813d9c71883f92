#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "io/config/config.h"
#include "trainer/plan/gpus.h"

// The hardware that a job is planned for. It comes either from the config's description of a cluster, or from the
// machines that the ranks (the training processes) run on.
namespace ballast {

constexpr int max_ranks = 65536;

// The GPU memory that NCCL's communicators were measured to take on a real GPU.
struct NcclBytes {
  int64_t all = 0;   // the communicator of all the ranks
  int64_t node = 0;  // the communicator of the node's ranks

  auto operator<=>(const NcclBytes&) const = default;
};

struct RankHardware {
  const Processor* processor = nullptr;
  int64_t device_capacity = 0;  // the bytes of device memory that the rank may use
  int node = 0;
  int threads = 1;
  NcclBytes nccl;
  int64_t disk_capacity = 0;  // the bytes in offload.folder, which all the ranks of the node share

  auto operator<=>(const RankHardware&) const = default;
};

struct Hardware {
  DeviceKind kind = DeviceKind::cpu;
  std::vector<RankHardware> ranks;
  std::vector<int64_t> node_memory;  // the bytes of host memory on each node
  bool calibrated = false;           // some of the processors' rates were measured by `ballast doctor`

  int rank_count() const { return static_cast<int>(ranks.size()); }
  // The memory that a plan should leave free on the rank's GPU, in case its libraries take more than the plan counts
  // for them. It is 0 unless the device is CUDA.
  int64_t margin_bytes(int rank) const;
};

// Where a rank's process runs.
struct RankHost {
  int node = 0;
  int threads = 1;
  int64_t node_memory = 0;
  std::optional<Gpu> gpu;
  NcclBytes nccl;
  int64_t node_disk = 0;
};

std::string_view name_of(DeviceKind kind);

// The bytes that a job may offload to the disk of one of the group's nodes. It is 0 without offload.folder.
int64_t disk_capacity(const Config& config, const NodeGroup& group);

// The hardware that the config's `cluster.nodes` describes.
Hardware cluster_hardware(const Config& config);

// The device that the config asks for. With `device: auto`, that is CUDA if this process was given GPUs, and otherwise
// the CPU.
DeviceKind device_at_hand(const Config& config);

// Throws the InputError for a job that needs GPUs but can't use them. `reason` follows "but" in the message.
[[noreturn]] void refuse_gpus(const Config& config, std::string_view reason);

// The hardware of running ranks, from one RankHost for each. The ranks use their GPUs if they have them.
Hardware hardware_at_hand(const Config& config, const std::vector<RankHost>& hosts);

// The length of the longest of the config's lists that have an entry for each rank, such as batch_shares. It is 1 if
// the config has no such list.
int ranks_named_by(const Config& config);

// Throws InputError unless the list under `key` is empty or has `ranks` entries. With `one_for_all`, a single entry is
// accepted too.
void check_list_length(const Config& config, std::string_view key, size_t length, int ranks, bool one_for_all);

}  // namespace ballast
