#include "slurm/allocation.h"

#include <algorithm>
#include <array>

#include "io/error.h"
#include "io/host.h"
#include "slurm/control.h"
#include "slurm/lists.h"

namespace ballast::slurm {
namespace {

int number_in(const char* name) { return static_cast<int>(std::strtol(variable(name).c_str(), nullptr, 10)); }

void add_group(Allocation& allocation, int group, const std::string& suffix) {
  const auto read = [&](const std::string& name) { return variable((name + suffix).c_str()); };
  const auto counts = [&](const std::string& name) { return expand_counts(read(name), name + suffix); };
  const std::vector<std::string> names = expand_hosts(read("SLURM_JOB_NODELIST"), "SLURM_JOB_NODELIST" + suffix);
  const std::vector<int> cpus = counts("SLURM_JOB_CPUS_PER_NODE");
  // Without a request, Slurm reports as many tasks as there are cores for.
  const bool has_tasks = !read("SLURM_NTASKS").empty() || !read("SLURM_NTASKS_PER_NODE").empty();
  const std::vector<int> tasks = has_tasks ? counts("SLURM_TASKS_PER_NODE") : std::vector<int>();
  for (size_t index = 0; index < names.size(); ++index) {
    Node& node = allocation.nodes.emplace_back(Node{names[index], group});
    if (cpus.size() == names.size()) node.cpus = cpus[index];
    if (tasks.size() == names.size()) node.tasks = tasks[index];
  }
  if (!read("SLURM_GPUS_PER_TASK").empty()) allocation.has_gpus_per_task = true;
  if (!read("SLURM_GPUS").empty()) allocation.has_gpus_in_all = true;
}

}  // namespace

std::optional<Allocation> Allocation::at_hand() {
  // A shell that ssh has put in a job has its id, and nothing else.
  if (variable("SLURM_JOB_ID").empty() || variable("SLURM_JOB_NODELIST").empty()) return {};
  Allocation allocation{variable("SLURM_JOB_ID"), number_in("SLURM_RESTART_COUNT"),
                        std::clamp(number_in("SLURM_HET_SIZE"), 1, 128)};
  // One task has the array's own id, which to Slurm's commands means all of them.
  if (const std::string task = variable("SLURM_ARRAY_TASK_ID"); !task.empty())
    allocation.job = fmt::format("{}_{}", variable("SLURM_ARRAY_JOB_ID"), task);
  for (int group = 0; group < allocation.groups; ++group)
    add_group(allocation, group, allocation.groups > 1 ? fmt::format("_HET_GROUP_{}", group) : "");
  return allocation;
}

Words Allocation::step_options(std::span<const Node> used) const {
  // Without --overlap, a step in a job with GPUs waits for ever behind one that has lost a node.
  Words words{"--overlap", "--whole", "--cpu-bind=none", "--export=ALL"};
  if (groups > 1) words.push_back(fmt::format("--het-group={}", used.front().group));
  if (!has_gpus_in_all) return words;
  // A step would ask for the whole job's count, even of a single node.
  static const std::map<std::string, int> counts = gpus_of_job(job);
  int gpus = 0;
  for (const Node& node : used) gpus += counts.contains(node.name) ? counts.at(node.name) : 0;
  if (std::ranges::any_of(counts, [](const auto& node) { return node.second > 0; }))
    words.push_back(fmt::format("--gpus={}", gpus));
  return words;
}

Words Allocation::one_task_on(const Node& node) const {
  return step_options({&node, 1}) + Words{"--nodes=1", "--ntasks=1", "--nodelist=" + node.name};
}

Environment step_environment() {
  constexpr std::array stale{"SLURM_NTASKS",        "SLURM_NPROCS",        "SLURM_NNODES",   "SLURM_JOB_NUM_NODES",
                             "SLURM_DISTRIBUTION",  "SLURM_CPUS_PER_TASK", "SLURM_HOSTFILE", "SLURM_CPU_BIND",
                             "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK",  "SLURM_EXACT",    "SLURM_EXPORT_ENV",
                             "SLURM_PTY_",          "SLURM_KILL_BAD_EXIT"};
  Environment environment = own_environment();
  const bool keeps_gpus_per_task = variable("SLURM_TRES_PER_TASK").find("gpu") != std::string::npos;
  std::erase_if(environment, [&](const auto& entry) {
    if (entry.first == "SLURM_GPUS" || entry.first.starts_with("SLURM_GPUS_HET_")) return true;  // the whole job's
    if (entry.first.starts_with("SLURM_TRES_PER_TASK") && keeps_gpus_per_task) return false;
    return std::ranges::any_of(stale, [&](const char* start) { return entry.first.starts_with(start); });
  });
  return environment;
}

Environment environment_without_job() {
  Environment environment = own_environment();
  if (!environment.contains("SLURM_JOB_ID")) return environment;
  std::erase_if(environment, [](const auto& entry) {
    const std::string& name = entry.first;
    return (name.starts_with("SLURM") && !name.starts_with("SLURM_CONF")) || name == "CUDA_VISIBLE_DEVICES" ||
           name == "GPU_DEVICE_ORDINAL" || name == "TMPDIR";
  });
  return environment;
}

Task Task::at_hand() {
  // The shell of `srun --pty` is the only task that runs.
  if (!variable("OMPI_COMM_WORLD_SIZE").empty() || !variable("SLURM_PTY_PORT").empty()) return {};
  const int count = number_in("SLURM_STEP_NUM_TASKS");
  return count > 1 ? Task{number_in("SLURM_PROCID"), count} : Task{};
}

}  // namespace ballast::slurm
