#include "slurm/control.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ctime>
#include <regex>
#include <sstream>
#include <thread>

#include "io/error.h"
#include "io/host.h"
#include "io/log.h"
#include "slurm/allocation.h"
#include "slurm/lists.h"

namespace ballast::slurm {
namespace {

constexpr double seconds_to_answer = 20;

// Inside a job, these commands matter most while Slurm is signalling all of its processes.
Invocation command(const Words& words, const Environment& environment) {
  return {words, environment, !variable("SLURM_JOB_ID").empty()};
}

Finished call(const Words& words, Environment environment = own_environment()) {
  // Users' own filters and formats.
  std::erase_if(environment, [](const auto& entry) {
    return entry.first.starts_with("SQUEUE_") || entry.first.starts_with("SINFO_") ||
           entry.first.starts_with("SCANCEL_");
  });
  if (words.front() != "sinfo") environment.erase("SLURM_CLUSTERS");  // a job's own record names its cluster
  environment["SLURM_TIME_FORMAT"] = "%s";
  try {
    return run_to_end(command(words, environment), seconds_to_answer);
  } catch (const Error& error) {
    return {false, {error.what()}};
  }
}

bool is_number(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

// Only for another cluster, as the option needs an accounting database, which not every site has.
Words cluster_option(const JobId& job) {
  if (job.cluster.empty()) return {};
  static std::string own = variable("SLURM_JOB_ID").empty() ? "" : variable("SLURM_CLUSTER_NAME");
  if (own.empty()) own = show({"config"})["ClusterName"];
  return own.empty() || own == job.cluster ? Words() : Words{"--clusters=" + job.cluster};
}

}  // namespace

std::optional<JobStatuses> query_jobs(const Words& numbers, const std::string& cluster, const std::string& user) {
  const std::string list = fmt::format("{}", fmt::join(numbers, ","));
  if (list.empty() || list.find_first_not_of("0123456789_,") != std::string::npos) return JobStatuses();
  const Finished answer = call(Words{"squeue"} + cluster_option({"", cluster}) +
                               (is_number(user) && numbers.size() > 1 ? Words{"--user=" + user} : Words()) +
                               Words{"--noheader", "--states=all", "--jobs=" + list, "--Format=" + status_format()});
  if (answer.is_success) return read_statuses(answer.text());
  return answer.text().find("Invalid job id") != std::string::npos ? std::optional(JobStatuses()) : std::nullopt;
}

std::optional<JobStatus> query_job(const JobId& job) {
  const JobStatuses found = query_jobs({job.number}, job.cluster).value_or(JobStatuses());
  return found.empty() ? std::nullopt : std::optional(found.begin()->second);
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

JobId submit_script(const fs::path& script, const Words& arguments, double seconds) {
  const Finished answer = run_to_end(
      command(Words{"sbatch", "--parsable"} + arguments + Words{text_of(script)}, environment_without_job()), seconds);
  JobId job;
  for (const std::string& line : answer.is_success ? answer.lines : Words()) {
    const std::string first = line.substr(0, line.find(';'));
    if (is_number(first)) {
      job = {first, line.substr(std::min(line.size(), first.size() + 1))};
    } else {
      log::info("{}", line);
    }
  }
  if (job.number.empty())
    throw Failure("sbatch didn't take {}:\n{}\nCheck the config's `slurm` and `cluster.nodes`.", text_of(script),
                  answer.text());
  return job;
}

Finished try_submitting(const Words& arguments) {
  return call(Words{"sbatch", "--test-only"} + arguments, environment_without_job());
}

std::optional<double> seconds_to_start(const Finished& answer) {
  const std::string text = answer.text();
  std::smatch found;
  if (!std::regex_search(text, found, std::regex(R"(to start at (\d{1,12}) )"))) return {};
  return std::max(0.0, std::difftime(std::stoll(found.str(1)), std::time(nullptr)));
}

bool would_start_now(const Words& arguments) {
  constexpr double clock_error = 5;
  const std::optional<double> wait = seconds_to_start(try_submitting(arguments));
  return wait && *wait <= clock_error;
}

Finished requeue_job(const JobId& job) {
  return call(Words{"scontrol"} + cluster_option(job) + Words{"requeue", job.number});
}

Finished cancel_job(const JobId& job) { return call(Words{"scancel"} + cluster_option(job) + Words{job.number}); }

Finished update_job(const JobId& job, const std::string& setting) {
  return call(Words{"scontrol"} + cluster_option(job) + Words{"update", "JobId=" + job.number, setting});
}

void kill_steps(const Words& jobs, const Words& names) {
  constexpr int most_looks = 5;
  const Words query{"squeue", "--noheader", "--steps", fmt::format("--jobs={}", fmt::join(jobs, ",")),
                    "--format=%i %j"};
  for (int look = 0; look < most_looks; ++look) {
    Words steps;
    for (const std::string& line : call(query).lines)
      if (const size_t space = line.find(' '); std::ranges::count(names, line.substr(space + 1)) > 0)
        steps.push_back(line.substr(0, space));
    if (steps.empty()) return;
    if (look == 0) call(Words{"scancel", "--signal=KILL"} + steps);
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
}

// A star marks a node that doesn't respond.
bool NodeStatus::is_down() const { return state.starts_with("down") || state.ends_with('*'); }
bool NodeStatus::is_usable() const { return !is_down() && !std::regex_search(state, std::regex("drain|fail|inval")); }

std::map<std::string, NodeStatus> query_nodes(const std::vector<std::string>& names) {
  std::map<std::string, NodeStatus> nodes;
  const Words words{"sinfo",
                    "--noheader",
                    "--all",
                    "--Node",
                    fmt::format("--nodes={}", fmt::join(names, ",")),
                    "--format=%N %m %T %G"};
  for (const std::string& line : call(words).lines) {
    std::string name;
    NodeStatus node;
    if (!(std::istringstream(line) >> name >> node.memory >> node.state >> node.gres)) continue;
    node.memory <<= 20;
    nodes[name] = node;
  }
  return nodes;
}

std::vector<PartitionNode> query_partitions() {
  const Finished answer = call({"sinfo", "--noheader", "--Node", "--exact", "--format=%N %R %a %l %s %m %T %G %f"});
  if (!answer.is_success) throw Failure("Slurm can't be asked for its partitions: {}", answer.text());
  std::vector<PartitionNode> nodes;
  for (const std::string& line : answer.lines) {
    std::string name;
    std::string availability;
    std::string sizes;  // such as 1-infinite
    PartitionNode node;
    std::istringstream fields(line);
    fields >> name >> node.partition >> availability >> node.time_limit >> sizes >> node.status.memory >>
        node.status.state >> node.status.gres >> node.features;
    if (!fields || availability != "up") continue;
    node.status.memory <<= 20;
    if (const std::string most = sizes.substr(sizes.find('-') + 1); is_number(most) && most.size() < 10)
      node.most_nodes = std::stoll(most);
    nodes.push_back(std::move(node));
  }
  return nodes;
}

std::map<std::string, std::string> show(const Words& what) {
  const Finished answer = call(Words{"scontrol", "show"} + what);
  const std::string text = answer.is_success ? answer.text() : "";
  const std::regex setting(R"((\w+)(?: += |=)(\S*))");
  std::map<std::string, std::string> settings;
  for (std::sregex_iterator found(text.begin(), text.end(), setting), end; found != end; ++found)
    settings.emplace(found->str(1), found->str(2));
  return settings;
}

std::optional<int> fewest_cpus(const std::string& partition) {
  const Finished answer = call(Words{"sinfo", "--noheader", "--exact", "--format=%c"} +
                               (partition.empty() ? Words() : Words{"--partition=" + partition}));
  std::optional<int> fewest;
  for (const std::string& line : answer.lines)
    if (is_number(line) && line.size() < 8) fewest = std::min(std::stoi(line), fewest.value_or(std::stoi(line)));
  return fewest;
}

}  // namespace ballast::slurm
