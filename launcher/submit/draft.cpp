#include "launcher/submit/draft.h"

#include <fmt/ranges.h>

#include <numeric>
#include <set>

#include "checkpoint/run_folder.h"
#include "checkpoint/run_inputs.h"
#include "checkpoint/run_rules.h"
#include "checkpoint/start.h"
#include "io/log.h"
#include "launcher/frozen_config.h"
#include "launcher/submit/request.h"
#include "launcher/submit/submit.h"
#include "launcher/supervisor/hosts.h"
#include "trainer/model/sources.h"
#include "trainer/plan/advice.h"
#include "trainer/plan/calibration.h"
#include "trainer/plan/disk.h"
#include "trainer/plan/report.h"

namespace ballast {
namespace {

constexpr double slow_disk_rate = 200e6;

void check_groups(const Config& config, const std::vector<NodeGroup>& groups) {
  int64_t nodes = 0;
  int64_t ranks = 0;
  for (const NodeGroup& group : groups) {
    nodes += group.count;
    ranks += group.count * group.gpus;
  }
  if (ranks > max_ranks)
    throw InputError("{}: the job is past the limit of {} ranks. Check its nodes.", text_of(config.file), max_ranks);
  if (nodes < config.launch.min_nodes)
    throw InputError("{}: elastic.min_nodes is {}, and the job has {}. Lower it, or add nodes.", text_of(config.file),
                     config.launch.min_nodes, nodes);
}

void warn_of_unnamed_gpus(const std::vector<NodeGroup>& groups) {
  std::set<std::string> unnamed;
  for (const NodeGroup& group : groups)
    if (group.partition.empty() && group.constraint.empty() && group.gres.empty()) unnamed.insert(group.gpu);
  if (unnamed.size() > 1)
    log::warning("Slurm isn't told which nodes have {}. Give each group a partition, constraint or gres.",
                 fmt::join(unnamed, " and "));
}

bool may_grow(const Draft& draft, int64_t nodes) {
  const Counts& smallest = draft.sizing.smallest;
  if (!draft.config.launch.grow || draft.config.hardware.nodes.empty() ||
      std::reduce(smallest.begin(), smallest.end()) == nodes)
    return false;
  const std::string obstacle = obstacle_to_growth(draft.config);
  if (!obstacle.empty()) log::info("The run keeps to one job: {}.", obstacle);
  return obstacle.empty();
}

void tell_of_fewer_nodes(const Draft& draft, int64_t nodes) {
  const Sizing& sizing = draft.sizing;
  if (draft.grows) {
    log::info(
        "It may start with as few as {} of its {} nodes, and takes the others as they come free, in further jobs. "
        "elastic.min_nodes and elastic.grow set that. The run may outlive the job whose id is printed.",
        std::reduce(sizing.smallest.begin(), sizing.smallest.end()), nodes);
  } else if (sizing.fewest_nodes < nodes && draft.groups.size() > 1) {
    log::info(
        "It needs all {} nodes to start. If it loses some, it may go on with as few as {}. elastic.min_nodes sets "
        "that.",
        nodes, sizing.fewest_nodes);
  } else if (sizing.fewest_nodes < nodes && !counts_tasks(draft.config)) {
    log::info("It may start and go on with as few as {} of its {} nodes. elastic.min_nodes sets that.",
              sizing.fewest_nodes, nodes);
  } else if (sizing.fewest_nodes < nodes) {
    log::info("It needs all {} nodes to start, as `slurm` counts its tasks. It may go on with as few as {}.", nodes,
              sizing.fewest_nodes);
  }
  if (sizing.fewest_nodes > draft.config.launch.min_nodes)
    log::info("It doesn't fit fewer than {} nodes: with fewer, it is requeued.", sizing.fewest_nodes);
}

}  // namespace

Draft::Draft(Config given, bool fresh) : config(std::move(given)), groups(node_groups_of(config)) {
  check_groups(config, groups);
  Hardware hardware = settle_hardware(config, groups);
  apply_calibration(read_calibration(), hardware);
  checkpoint::check_run_folder(config.output_dir, fresh);
  config = frozen_config(config, hardware.rank_count(), fresh);

  completed = config;
  model = describe_model(completed, fetch_model(config, hub::Parts::config));
  const Job job(completed, *model, hardware);
  const Plan plan = make_plan(job);
  if (!plan.fits()) refuse_to_start(job, plan);
  if (hardware.kind == DeviceKind::cuda && BALLAST_HAS_CUDA == 0)
    throw InputError(
        "{}: the job is for GPUs, and this is a CPU build of Ballast. Build it with BALLAST_BUILD=cuda, or set "
        "`device: cpu` or `device: simulated`.",
        text_of(config.file));
  check_resumable(completed, fresh, {});
  if (hardware.kind == DeviceKind::cuda) warn_of_unnamed_gpus(groups);
  log::info("It fits {} ranks, with {} rows a step: {}", hardware.rank_count(), job.global_batch_size(),
            describe_settings(job, plan));
  sizing = size_job(job, plan, groups);
  grows = may_grow(*this, std::ssize(hardware.node_memory));
  tell_of_fewer_nodes(*this, std::ssize(hardware.node_memory));
  seconds_to_stop = 2 * (plan.step_seconds + static_cast<double>(disk_needs(job, plan).each_bytes) / slow_disk_rate);
}

Config config_to_submit(const ConfigSource& source, bool fresh) {
  Config config = checkpoint::load_run_config(source, ConfigUse::train, fresh);
  use_caches_of(config);
  return config;
}

void check_resumable(const Config& config, bool fresh, const std::optional<PreparedData>& data) {
  checkpoint::check_inputs_are_safe(config, fresh, data ? data->files : FileChecksums());
  const std::optional<checkpoint::Start> start = checkpoint::find_start(config, fresh);
  if (!start) return;
  checkpoint::RunInfo now = start->manifest.run;
  for (const auto& [key, value] : result_settings(config)) now.settings[key] = value;
  now.global_batch_size = *config.loop.global_batch_size;
  if (data) {
    now.data_fingerprint = data->fingerprint;
    now.data_files = data->files;
  }
  checkpoint::require_same_run(config, *start, now, start->manifest.position.total_steps,
                               fetch_model(config, hub::Parts::config).model);
}

}  // namespace ballast
