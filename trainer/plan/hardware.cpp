#include "trainer/plan/hardware.h"

#include <algorithm>
#include <array>

#include "io/error.h"
#include "trainer/plan/machine.h"

namespace ballast {
namespace {

constexpr int64_t mebibyte = int64_t{1} << 20;
constexpr int max_ranks = 65536;

// Usable memory is what CUDA reports as the total, which is less than the size in the name.
constexpr auto gpus = std::to_array<Processor>({
    {"v100-16gb", 16140 * mebibyte, false, 125e12, 15.7e12, 900e9, 12e9, 120e9},
    {"v100-32gb", 32490 * mebibyte, false, 125e12, 15.7e12, 900e9, 12e9, 120e9},
    {"a100-40gb", 40320 * mebibyte, true, 312e12, 19.5e12, 1555e9, 24e9, 230e9},
    {"a100-80gb", 81030 * mebibyte, true, 312e12, 19.5e12, 2039e9, 24e9, 230e9},
    {"h100-80gb", 80990 * mebibyte, true, 989e12, 67e12, 3350e9, 48e9, 360e9},
    {"h200", 143070 * mebibyte, true, 989e12, 67e12, 4800e9, 48e9, 360e9},
    {"a10", 22500 * mebibyte, true, 125e12, 31.2e12, 600e9, 24e9, 12e9},
    {"l40s", 45370 * mebibyte, true, 362e12, 91.6e12, 864e9, 24e9, 12e9},
    {"rtx3090", 24120 * mebibyte, true, 71e12, 35.6e12, 936e9, 24e9, 8e9},
    {"rtx4090", 24080 * mebibyte, true, 165e12, 82.6e12, 1008e9, 24e9, 8e9},
});

constexpr Processor cpu_core{"cpu", 0, false, 100e9, 100e9, 10e9, 10e9, 5e9};

const Processor* find_gpu(const Config& config, std::string_view key, std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (name == "h100") name = "h100-80gb";
  if (const auto* found = std::ranges::find(gpus, name, &Processor::name); found != gpus.end()) return found;
  std::string known;
  for (const Processor& gpu : gpus) known += fmt::format("{}{}", known.empty() ? "" : ", ", gpu.name);
  throw InputError("{}: {}: \"{}\" isn't a known GPU. Choose the nearest of {}, and give its size in device_memory.",
                   text_of(config.file), key, name, known);
}

void apply_memory_caps(const Config& config, Hardware& hardware) {
  const std::vector<int64_t>& caps = config.hardware.device_memory;
  check_list_length(config, "device_memory", caps.size(), hardware.rank_count(), true);
  if (caps.empty()) return;
  for (size_t rank = 0; rank < hardware.ranks.size(); ++rank)
    hardware.ranks[rank].device_capacity = caps[rank % caps.size()];
}

DeviceKind device_at_hand(const Config& config) {
  if (config.hardware.device == DeviceKind::cuda || (!config.hardware.device && was_given_gpus()))
    throw InputError(
        "{}: device: {}, but this build of Ballast has no CUDA. Set `device: cpu` to train on the CPU, or "
        "`device: simulated` to rehearse a GPU job.",
        text_of(config.file), config.hardware.device ? "is cuda" : "is auto and the job has GPUs");
  return config.hardware.device.value_or(DeviceKind::cpu);
}

}  // namespace

std::string_view name_of(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return "cpu";
  return kind == DeviceKind::cuda ? "cuda" : "simulated";
}

void check_list_length(const Config& config, std::string_view key, size_t length, int ranks, bool one_for_all) {
  if (length == 0 || length == static_cast<size_t>(ranks) || (one_for_all && length == 1)) return;
  throw InputError("{}: {} has {} entries, and the job has {} ranks. Give one for each rank{}.", text_of(config.file),
                   key, length, ranks, one_for_all ? ", or one for all" : "");
}

int ranks_named_by(const Config& config) {
  return static_cast<int>(
      std::max({size_t{1}, config.hardware.device_memory.size(), config.hardware.simulated_gpu.size(),
                config.tuning.batch_shares.size(), config.tuning.state_shares.size()}));
}

Hardware cluster_hardware(const Config& config) {
  Hardware hardware{.kind = config.hardware.device.value_or(DeviceKind::cuda)};
  for (const NodeGroup& group : config.hardware.nodes) {
    if (group.count > max_ranks || group.gpus > max_ranks ||
        hardware.rank_count() + group.count * group.gpus > max_ranks)
      throw InputError("{}: cluster.nodes is past the limit of {} ranks. Check count and gpus.", text_of(config.file),
                       max_ranks);
    const bool on_cpu = hardware.kind == DeviceKind::cpu;
    const Processor* processor = on_cpu ? &cpu_core : find_gpu(config, "cluster.nodes.gpu", group.gpu);
    for (int64_t node = 0; node < group.count; ++node) {
      const RankHardware rank{processor, on_cpu ? group.host_memory : processor->usable_bytes,
                              static_cast<int>(hardware.node_memory.size())};
      hardware.ranks.insert(hardware.ranks.end(), static_cast<size_t>(group.gpus), rank);
      hardware.node_memory.push_back(group.host_memory);
    }
  }
  apply_memory_caps(config, hardware);
  return hardware;
}

Hardware hardware_at_hand(const Config& config, const std::vector<RankHost>& hosts) {
  Hardware hardware{.kind = device_at_hand(config)};
  const std::vector<std::string>& names = config.hardware.simulated_gpu;
  const bool simulated = hardware.kind == DeviceKind::simulated;
  if (simulated) check_list_length(config, "simulated_gpu", names.size(), static_cast<int>(hosts.size()), true);
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    const RankHost& host = hosts[rank];
    if (host.node == std::ssize(hardware.node_memory)) hardware.node_memory.push_back(host.node_memory);
    const Processor* processor = simulated ? find_gpu(config, "simulated_gpu", names[rank % names.size()]) : &cpu_core;
    const int64_t capacity = simulated ? processor->usable_bytes : hardware.node_memory[host.node];
    hardware.ranks.push_back({processor, capacity, host.node, host.threads});
  }
  apply_memory_caps(config, hardware);
  return hardware;
}

}  // namespace ballast
