#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "io/config/config.h"
#include "trainer/plan/gpus.h"

namespace ballast {

constexpr int max_ranks = 65536;

// What NCCL's communicators were found to take of a real GPU: that of all the ranks, and that of the node's.
struct NcclBytes {
  int64_t all = 0;
  int64_t node = 0;

  auto operator<=>(const NcclBytes&) const = default;
};

struct RankHardware {
  const Processor* processor = nullptr;
  int64_t device_capacity = 0;
  int node = 0;
  int threads = 1;
  NcclBytes nccl;
  int64_t disk_capacity = 0;  // of offload.folder, for all the ranks of its node

  auto operator<=>(const RankHardware&) const = default;
};

struct Hardware {
  DeviceKind kind = DeviceKind::cpu;
  std::vector<RankHardware> ranks;
  std::vector<int64_t> node_memory;
  bool calibrated = false;  // some rates were measured

  int rank_count() const { return static_cast<int>(ranks.size()); }
  // What a plan should leave free on a GPU, for whatever its libraries take beyond their allowances.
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

// What a job may put on the disk of one of these nodes.
int64_t disk_capacity(const Config& config, const NodeGroup& group);

// The nodes that `cluster` describes.
Hardware cluster_hardware(const Config& config);

// What the config asks for; or with `device: auto`, CUDA if this process was given GPUs.
DeviceKind device_at_hand(const Config& config);

// For a job that needs GPUs, and can't use them.
[[noreturn]] void refuse_gpus(const Config& config, std::string_view reason);

// The given processes, on their GPUs if they have them.
Hardware hardware_at_hand(const Config& config, const std::vector<RankHost>& hosts);

// How many ranks the config's lists are written for: 1 if it has none.
int ranks_named_by(const Config& config);

// Refuses a list that has neither `ranks` entries, nor none, nor one where `one_for_all`.
void check_list_length(const Config& config, std::string_view key, size_t length, int ranks, bool one_for_all);

}  // namespace ballast
