#include "slurm/control.h"

#include <algorithm>
#include <regex>
#include <sstream>

#include "io/error.h"
#include "io/log.h"
#include "slurm/allocation.h"
#include "slurm/lists.h"

namespace ballast::slurm {
namespace {

constexpr double seconds_to_answer = 20;
constexpr double seconds_to_submit = 600;  // sbatch tries again while the controller is busy

Finished call(const Words& words) {
  Environment environment = own_environment();
  // Users' own filters and formats.
  std::erase_if(environment, [](const auto& entry) {
    return entry.first.starts_with("SQUEUE_") || entry.first.starts_with("SINFO_") ||
           entry.first.starts_with("SCANCEL_") || entry.first == "SLURM_TIME_FORMAT";
  });
  try {
    return run_to_end({words, environment}, seconds_to_answer);
  } catch (const Error& error) {
    return {false, {error.what()}};
  }
}

bool is_number(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

}  // namespace

std::optional<JobStatus> query_job(const std::string& job) {
  if (job.empty() || job.find_first_not_of("0123456789_") != std::string::npos) return {};
  const Finished answer = call({"squeue", "--noheader", "--states=all", "--jobs=" + job,
                                "--Format=State:24,BatchFlag:8,TimeLeft:24,PreemptTime:32,NodeList:60000"});
  if (!answer.is_success) return {};
  std::optional<JobStatus> status;
  for (const std::string& line : answer.lines) {
    std::string state;
    std::string batch_flag;
    std::string left;
    std::string preempted_at;
    std::string nodes;
    std::istringstream(line) >> state >> batch_flag >> left >> preempted_at >> nodes;
    if (!is_number(batch_flag)) continue;  // a warning
    if (!status) status = {state, batch_flag != "0", seconds_in(left)};
    if (preempted_at.find(':') != std::string::npos) status->is_preempted = true;
    if (const auto own = seconds_in(left); own && (!status->seconds_left || own < status->seconds_left))
      status->seconds_left = own;
    for (std::string& node : expand_hosts(nodes, "squeue")) status->nodes.push_back(std::move(node));
  }
  return status;
}

std::map<std::string, int> gpus_of_job(const std::string& job) {
  // Such as: Nodes=n[2-3] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:3(IDX:0-1,4),nic:1
  const std::regex detail(R"(^\s*Nodes=(\S+) CPU_IDs=.* GRES=(\S*))");
  const std::regex gpus(R"((?:^|,)gpu[^(,]*\(IDX:([-,0-9]+)\))");
  std::map<std::string, int> counts;
  for (const std::string& line : call({"scontrol", "--details", "show", "job", job}).lines) {
    std::smatch found;
    if (!std::regex_search(line, found, detail)) continue;
    size_t count = 0;
    for (std::sregex_iterator kind(found[2].first, found[2].second, gpus), end; kind != end; ++kind)
      count += expand_hosts(fmt::format("gpu[{}]", kind->str(1)), "scontrol").size();
    for (const std::string& node : expand_hosts(found.str(1), "scontrol")) counts[node] = static_cast<int>(count);
  }
  return counts;
}

std::string submit_script(const fs::path& script, const Words& arguments) {
  const Finished answer =
      run_to_end({Words{"sbatch", "--parsable"} + arguments + Words{text_of(script)}, environment_without_job()},
                 seconds_to_submit);
  std::string job;
  for (const std::string& line : answer.is_success ? answer.lines : Words()) {
    const std::string first = line.substr(0, line.find(';'));  // before the cluster's name
    if (is_number(first)) {
      job = first;
    } else {
      log::info("{}", line);
    }
  }
  if (job.empty())
    throw Failure("sbatch didn't take {}:\n{}\nCheck the config's `slurm` and `cluster.nodes`.", text_of(script),
                  answer.text());
  return job;
}

Finished requeue_job(const std::string& job) { return call({"scontrol", "requeue", job}); }
Finished cancel_job(const std::string& job) { return call({"scancel", job}); }

std::optional<int> fewest_cpus(const std::string& partition) {
  const Finished answer = call(Words{"sinfo", "--noheader", "--exact", "--format=%c"} +
                               (partition.empty() ? Words() : Words{"--partition=" + partition}));
  std::optional<int> fewest;
  for (const std::string& line : answer.lines)
    if (is_number(line) && line.size() < 8) fewest = std::min(std::stoi(line), fewest.value_or(std::stoi(line)));
  return fewest;
}

}  // namespace ballast::slurm
