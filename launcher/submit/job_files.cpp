#include "launcher/submit/job_files.h"

#include <fmt/ranges.h>

#include <numeric>

#include "io/hash.h"
#include "launcher/common/orders.h"
#include "launcher/submit/request.h"

namespace ballast {
namespace {

// For a job with these nodes of the groups. One of a single group may start with as few as `fewest`.
std::vector<slurm::Options> options_for(const Config& config, const std::vector<NodeGroup>& groups,
                                        const Sizing& sizing, double seconds_to_stop, const Counts& nodes,
                                        int64_t fewest) {
  std::vector<NodeGroup> chosen;
  Sizing part{fewest};
  for (const size_t group : groups_in(nodes)) {
    chosen.emplace_back(groups[group]).count = nodes[group];
    part.host_memory.push_back(sizing.host_memory[group]);
  }
  return sbatch_options(config, chosen, part, seconds_to_stop);
}

Words command_for(const JobFiles& files, const fs::path& script, const std::vector<NodeGroup>& groups,
                  const Counts& nodes) {
  std::vector<int64_t> ranks;
  for (const size_t group : groups_in(nodes)) ranks.push_back(groups[group].gpus);
  Words words{
      orders::main_program(), "launch", files.config_file, "--ranks-per-node", fmt::format("{}", fmt::join(ranks, ",")),
      "--follow-up",          script};
  if (files.profiles) words.emplace_back("--profile");
  return files.wish ? words + Words{"--groups", fmt::format("{}", fmt::join(groups_in(nodes), ","))} : words;
}

Counts one_node_of(size_t group, size_t group_count) {
  Counts nodes(group_count);
  nodes[group] = 1;
  return nodes;
}

}  // namespace

JobFiles::JobFiles(const Config& config, const std::vector<NodeGroup>& groups, const Sizing& sizing,
                   double seconds_to_stop, const Environment& exports, bool grows, bool profile)
    : profiles(profile), run_folder(config.output_dir), yaml(to_yaml(config)) {
  Counts nodes(groups.size());
  const std::vector<size_t> needed = groups_in(sizing.smallest);
  for (size_t group = 0; group < groups.size(); ++group) {
    const bool is_whole = !grows || needed == std::vector{group};
    nodes[group] = is_whole ? groups[group].count : sizing.smallest[group];
  }
  const int64_t fewest = grows ? std::reduce(sizing.smallest.begin(), sizing.smallest.end()) : sizing.fewest_nodes;
  script = {options_for(config, groups, sizing, seconds_to_stop, nodes, fewest), config.launch.setup, exports};
  std::string contents = yaml + script.text() + (profiles ? "--profile" : "");
  for (size_t group = 0; grows && group < groups.size(); ++group) {
    const auto options = options_for(config, groups, sizing, seconds_to_stop, one_node_of(group, groups.size()), 1);
    further_scripts.push_back({{for_further_job(options.front())}, config.launch.setup, exports});
    contents += further_scripts.back().text();
  }
  config_file = launch_folder(run_folder) / fmt::format("job-{:08x}.yaml", checksum(contents) >> 32U);
  script_file = fs::path(config_file).replace_extension("sbatch");
  if (grows) wish = {config_file, {}, script.arguments(), nodes, sizing.smallest};
  script.command = command_for(*this, script_file, groups, nodes);
  for (size_t group = 0; group < further_scripts.size(); ++group) {
    wish->groups.push_back({groups[group].count, groups[group].gpus, further_scripts[group].arguments()});
    further_scripts[group].command =
        command_for(*this, wish->further_script(group), groups, one_node_of(group, groups.size()));
  }
}

void JobFiles::write() const {
  make_folders(launch_folder(run_folder));
  make_folders(log_folder(run_folder));  // Slurm doesn't, and fails the job without a word
  write_atomically(config_file, yaml);
  write_atomically(script_file, script.text());
  if (wish) wish->write();
  for (size_t group = 0; group < further_scripts.size(); ++group)
    write_atomically(wish->further_script(group), further_scripts[group].text());
}

}  // namespace ballast
