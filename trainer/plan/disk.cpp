#include "trainer/plan/disk.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>

#include "checkpoint/run_folder.h"
#include "io/log.h"
#include "io/progress.h"
#include "trainer/plan/moments.h"
#include "trainer/plan/offload_folder.h"

namespace ballast {
namespace {

int64_t shard_bytes(const Job& job) {
  return optimizer_state_bytes(job.config.optimizer.kind, job.parameters.count(true));
}

fs::path nearest_existing(const fs::path& folder) {
  std::error_code error;
  fs::path existing = fs::absolute(folder);
  while (!fs::exists(existing, error) && existing.has_relative_path()) existing = existing.parent_path();
  return existing;
}

// What the first node's offloaded state is about to take from the file system of output_dir.
int64_t scratch_beside_run(const Job& job, const Plan& plan) {
  struct stat scratch{};
  struct stat run{};
  const bool is_shared = plan.disk_bytes(0) > 0 && stat(offload_folder(job.config).c_str(), &scratch) == 0 &&
                         stat(nearest_existing(job.config.output_dir).c_str(), &run) == 0 &&
                         scratch.st_dev == run.st_dev;
  return is_shared ? plan.disk_bytes(0) : 0;
}

// Empty for a file system that reports no size, as those over object stores do.
std::optional<int64_t> free_bytes(const fs::path& folder) {
  std::error_code error;
  const fs::space_info space = fs::space(nearest_existing(folder), error);
  if (error || space.capacity == 0 || static_cast<int64_t>(space.available) < 0) return {};
  return static_cast<int64_t>(space.available);
}

}  // namespace

DiskNeeds disk_needs(const Job& job, const Plan& plan) {
  constexpr int64_t files_beside_shards = 8;  // the manifest, the configs and the tokenizer
  const LoopConfig& loop = job.config.loop;
  const int64_t result =
      job.config.lora ? 4 * job.parameters.count(true)
                      : (job.parameters.count(true) + job.parameters.count(false)) * size_of(job.model.weight_type) +
                            job.model.other_models_bytes;
  const int64_t requested = loop.saving.never && !loop.save_seconds ? 0 : loop.save_total_limit;
  const int64_t recovery =
      loop.recovery_save_seconds > 0 || loop.load_best_model_at_end ? checkpoint::recovery_saves_kept : 0;
  const int64_t best = job.config.data.has_validation() && requested + recovery > 0 ? 1 : 0;
  return {shard_bytes(job) + (job.config.lora ? result : 0),
          plan.division->kinds.front().groups.trainable.size() + files_beside_shards, requested + recovery + best + 1,
          result};
}

int64_t check_disk_space(const Job& job, const Plan& plan, SaveCounts saves) {
  const fs::path& folder = job.config.output_dir;
  std::optional<int64_t> free = free_bytes(folder);
  if (!free) return checkpoint::recovery_saves_kept;
  const int64_t scratch = scratch_beside_run(job, plan);
  free = std::max<int64_t>(0, *free - scratch);
  const DiskNeeds needs = disk_needs(job, plan);
  // An old checkpoint goes only after a new one is whole.
  const int64_t limit = job.config.loop.save_total_limit;
  const int64_t all = saves.on_disk + saves.to_come;
  const int64_t at_peak =
      std::clamp<int64_t>(limit + 1 - saves.on_disk, std::min<int64_t>(1, saves.to_come), saves.to_come);
  const int64_t at_end = saves.to_come == 0 ? 0 : std::min(all, limit) - saves.on_disk;
  // A logged step adds to metrics.jsonl, train.log and TensorBoard's file.
  const int64_t logs = saves.logged_steps * (job.config.loop.use_tensorboard ? 700 : 400);
  const int64_t certain = logs + std::max(at_peak * needs.each_bytes, at_end * needs.each_bytes + needs.final_bytes);
  if (*free < certain)
    throw Error(
        ExitStatus::does_not_fit,
        fmt::format(
            "{} has {} free{}, and this run needs {}: a checkpoint takes {}, the result {}, and the logs {}. Free some "
            "space, keep fewer saves with save_total_limit, or choose another output_dir.",
            text_of(folder), format_bytes(*free), scratch > 0 ? " beside the state in offload.folder" : "",
            format_bytes(certain), format_bytes(needs.each_bytes), format_bytes(needs.final_bytes),
            format_bytes(logs)));
  // Saves by time, and the best, may come on top of those that are certain.
  const LoopConfig& loop = job.config.loop;
  const bool may_reach_limit = loop.save_seconds || (loop.early_stopping_patience && !loop.saving.never);
  const int64_t by_request =
      may_reach_limit ? std::max(certain, logs + (limit + 1 - saves.on_disk) * needs.each_bytes) : certain;
  const int64_t best = job.config.data.has_validation() ? 1 : 0;
  const int64_t spare = (*free - by_request) / needs.each_bytes + saves.recovery_on_disk - best;
  if (spare < 1 && loop.recovery_save_seconds > 0 && saves.to_come > 0)
    log::warning("{} has {} free, and a checkpoint takes {}. That leaves no room for recovery saves, so none is made",
                 text_of(folder), format_bytes(*free), format_bytes(needs.each_bytes));
  return std::clamp<int64_t>(spare, 0, checkpoint::recovery_saves_kept);
}

void check_file_size_limit(const Job& job, const Plan& plan, int rank) {
  const double fraction = plan.division->kinds[plan.division->kind_of_rank[rank]].groups.trainable.fraction();
  const int64_t scratch = plan.buffers_of(rank).list.total_bytes(Place::disk);
  const auto own = static_cast<int64_t>(fraction * static_cast<double>(shard_bytes(job)));
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(std::max(own, scratch)) > limit.rlim_cur)
    throw Error(ExitStatus::does_not_fit,
                fmt::format("{} takes {}, and files are limited to {}. Raise `ulimit -f`.",
                            scratch > own ? "The file in offload.folder" : "A checkpoint's shard",
                            format_bytes(std::max(own, scratch)), format_bytes(static_cast<int64_t>(limit.rlim_cur))));
}

}  // namespace ballast
