#include "launcher/local_hardware.h"

#include "io/error.h"
#include "trainer/plan/calibration.h"
#include "trainer/plan/machine.h"
#include "trainer/plan/offload_folder.h"

namespace ballast {
namespace {

Hardware uncalibrated(const Config& config, std::optional<int> ranks) {
  if (!config.hardware.nodes.empty()) {
    if (ranks) throw InputError("{}: `cluster` gives the ranks already. Remove it, or --ranks.", text_of(config.file));
    return cluster_hardware(config);
  }
  const bool on_gpus = device_at_hand(config) == DeviceKind::cuda;
  const std::vector<Gpu> gpus = on_gpus ? local_gpus() : std::vector<Gpu>();
  const auto count = static_cast<size_t>(ranks.value_or(on_gpus ? std::ssize(gpus) : ranks_named_by(config)));
  if (on_gpus && (gpus.empty() || count > gpus.size()))
    refuse_gpus(config, fmt::format("NVML shows {} GPUs here. Describe the job's nodes under `cluster`", gpus.size()));
  const std::vector<int> cpus = allowed_cpus();
  std::vector hosts(count, RankHost{0, thread_count(cpus, std::vector(count, cpus)), usable_host_memory()});
  const OffloadRoom disk = offload_room(config);
  report_useless_folder(config, disk.problem);
  hosts.front().node_disk = disk.bytes;
  for (size_t rank = 0; on_gpus && rank < count; ++rank) hosts[rank].gpu = gpus[rank];
  return hardware_at_hand(config, hosts);
}

}  // namespace

Hardware planned_hardware(const Config& config, std::optional<int> ranks) {
  Hardware hardware = uncalibrated(config, ranks);
  apply_calibration(read_calibration(), hardware);
  return hardware;
}

}  // namespace ballast
