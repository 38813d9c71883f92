#include "launcher/frozen_config.h"

#include "checkpoint/start.h"
#include "io/log.h"
#include "trainer/plan/job.h"

namespace ballast {

Config frozen_config(Config config, int ranks, bool fresh) {
  LoopConfig& loop = config.loop;
  config.output_dir = fs::absolute(config.output_dir);
  if (!config.data.prepared_path.empty()) config.data.prepared_path = fs::absolute(config.data.prepared_path);
  if (!loop.resume_from.empty()) loop.resume_from = fs::absolute(loop.resume_from);
  if (const int64_t resumed = checkpoint::resumed_global_batch(config, fresh); resumed > 0) {
    log::info("The run in {} keeps its global batch of {} rows", text_of(config.output_dir), resumed);
    loop.global_batch_size = resumed;
  }
  loop.global_batch_size = global_batch_of(config, ranks);
  loop.gradient_accumulation_steps = 1;
  return config;
}

void check_list_lengths(const Config& config, int ranks) {
  check_list_length(config, "batch_shares", config.tuning.batch_shares.size(), ranks, false);
  check_list_length(config, "state_shares", config.tuning.state_shares.size(), ranks, false);
  check_list_length(config, "device_memory", config.hardware.device_memory.size(), ranks, true);
  if (config.hardware.device == DeviceKind::simulated)
    check_list_length(config, "simulated_gpu", config.hardware.simulated_gpu.size(), ranks, true);
}

}  // namespace ballast
