#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "io/config/config.h"

namespace ballast {

// A kind of GPU, or a CPU core. The rates are the makers' peaks, and serve only the estimate of a step's time.
struct Processor {
  std::string_view name;
  int64_t usable_bytes;
  bool has_bf16;
  double half_flops;
  double fp32_flops;
  double memory_rate;  // bytes a second, like the two below
  double host_link_rate;
  double peer_link_rate;
};

struct RankHardware {
  const Processor* processor = nullptr;
  int64_t device_capacity = 0;
  int node = 0;
  int threads = 1;

  auto operator<=>(const RankHardware&) const = default;
};

struct Hardware {
  DeviceKind kind = DeviceKind::cpu;
  std::vector<RankHardware> ranks;
  std::vector<int64_t> node_memory;

  int rank_count() const { return static_cast<int>(ranks.size()); }
};

// Where a rank's process runs.
struct RankHost {
  int node = 0;
  int threads = 1;
  int64_t node_memory = 0;
};

std::string_view name_of(DeviceKind kind);

// The nodes that `cluster` describes.
Hardware cluster_hardware(const Config& config);

// The given processes, with the devices that the config asks for.
Hardware hardware_at_hand(const Config& config, const std::vector<RankHost>& hosts);

// How many ranks the config's lists are written for: 1 if it has none.
int ranks_named_by(const Config& config);

// Refuses a list that has neither `ranks` entries, nor none, nor one where `one_for_all`.
void check_list_length(const Config& config, std::string_view key, size_t length, int ranks, bool one_for_all);

}  // namespace ballast
