#include "launcher/submit/submit.h"

#include <boost/algorithm/string.hpp>

#include "checkpoint/claim.h"
#include "checkpoint/run_rules.h"
#include "io/data/prepared.h"
#include "io/host.h"
#include "io/hub/settings.h"
#include "io/log.h"
#include "io/run/run_state.h"
#include "launcher/growth/job_queue.h"
#include "launcher/situation.h"
#include "launcher/submit/draft.h"
#include "launcher/submit/request.h"
#include "launcher/supervisor/hosts.h"
#include "launcher/sweep.h"
#include "trainer/model/model_notices.h"
#include "trainer/plan/machine.h"

namespace ballast {
namespace {

constexpr int64_t login_node_threads = 2;

// Compute nodes are often offline, and too dear to tokenise on.
std::optional<PreparedData> fetch_and_prepare(const Config& config, const Architecture& model, bool leaves_data) {
  const ModelSources sources = fetch_model(config, hub::Parts::weights);
  if (leaves_data) return {};
  PreparedData data = prepare_data_for(model, for_login_node(config), sources);
  log::info("{}", data.report);
  give_model_notices(model, config, sources, data.train);
  return data;
}

void require_no_job(const fs::path& folder) {
  checkpoint::require_vacancy(folder, checkpoint::supervisor_claims_name);
  checkpoint::require_vacancy(folder, checkpoint::claims_name);
}

// Where the first job's nodes are free, one job is all that the run needs of that group.
RunJob choose_first_job(const Wish& wish, const Config& config) {
  RunJob whole = wish.first_job();
  if (whole.nodes == wish.fewest_nodes || puts_off_start(config)) return whole;
  const Words all{fmt::format("--nodes={}", std::ranges::max(whole.nodes)), whole.script};
  return slurm::would_start_now(whole.arguments + all) ? whole : wish.smallest_job();
}

std::string enqueue(const Config& config, const JobFiles& files, bool fresh) {
  const fs::path& folder = config.output_dir;
  const checkpoint::Claim claim(folder, {}, checkpoint::brief_visit, checkpoint::supervisor_claims_name);
  RunState earlier = RunState::read(folder);
  require_no_other_job(folder);
  files.write();
  if (fresh) {
    const checkpoint::RunFolder moved_aside(folder, true);
    earlier = {};
  }
  withdraw_stop_request(folder);
  remove_cards(folder);
  RunJob first = files.wish ? choose_first_job(*files.wish, config) : RunJob{.arguments = files.script.arguments()};
  const slurm::JobId job = slurm::submit_script(files.script_file, first.arguments);
  first.id = job.number;
  RunState state{.stage = Stage::queued,
                 .step = earlier.step,
                 .total_steps = earlier.total_steps,
                 .restarts = earlier.restarts,
                 .sbatch_arguments = first.arguments};
  if (files.wish) state.roster = {.jobs = {first}, .wanted = files.wish->all_nodes()};
  record_job(state, job, slurm::query_job(job));
  state.write(folder);
  try {
    if (files.wish && !puts_off_start(config)) JobQueue(*files.wish, folder, state).top_up();
  } catch (const Error& error) {
    log::warning("The run starts with the jobs that Slurm has taken, and asks for the rest again then. {}",
                 error.what());
  }
  return job.number;
}

// The job finds all that it needs in this shell's caches, even at a site that passes no variables on to it.
void keep_to_caches(Draft& draft) {
  const auto may_move_cache = [](const std::string& line) {
    return line.find("HF_") != std::string::npos || line.find("XDG_") != std::string::npos;
  };
  if (std::ranges::any_of(draft.config.launch.setup, may_move_cache)) return;
  Environment& exports = draft.exports;
  exports["HF_HUB_OFFLINE"] = "1";
  if (cache_folder().empty() && variable("HF_HOME").empty()) return;
  exports["HF_HUB_CACHE"] = hub::Settings::from_environment().cache;
  if (!variable("XDG_CACHE_HOME").empty()) exports["XDG_CACHE_HOME"] = fs::absolute(variable("XDG_CACHE_HOME"));
}

// An option on sbatch's command line overrides its variable, but there is none that says `false`.
void drop_variables_of_false_options(const slurm::BatchScript& script) {
  for (const slurm::Options& options : script.components) {
    for (const auto& [name, value] : options) {
      const std::string variable = name == "mem" ? "mem-per-node" : name;
      if (value == "false")
        unsetenv(("SBATCH_" + boost::to_upper_copy(boost::replace_all_copy(variable, "-", "_"))).c_str());
    }
  }
}

std::vector<Draft> draft_runs(const Arguments& arguments) {
  if (arguments.has("sweep")) return draft_sweep(arguments);
  const bool fresh = arguments.has("fresh");
  return {Draft(config_to_submit(arguments.config_source(), fresh), fresh)};
}

void print_script(const Draft& draft) {
  const JobFiles files = draft.files();
  try {
    files.write();
  } catch (const Error& error) {
    log::warning("{} The script won't run without its config.", error.what());
  }
  fmt::print("{}", files.script.text());
}

}  // namespace

void use_caches_of(const Config& config) {
  for (const auto& [name, value] : config.launch.env)
    if (name.starts_with("HF_") || name == "XDG_CACHE_HOME") setenv(name.c_str(), value.c_str(), 1);
}

Config for_login_node(Config config) {
  config.data.processes = config.data.processes.value_or(std::min(login_node_threads, std::ssize(allowed_cpus())));
  return config;
}

Submission write_smaller_job(const fs::path& script, const std::vector<int64_t>& counts, const std::string& job_name) {
  ConfigSource source{.file = fs::path(script).replace_extension(".yaml"), .is_quiet = true};
  if (script.parent_path().filename() != launch_folder("").filename() || !fs::exists(source.file))
    throw Failure("{} isn't a script that `ballast submit` wrote.", text_of(script));
  const Config whole = checkpoint::load_run_config(source, ConfigUse::train, false);
  std::vector<NodeGroup> groups = whole.hardware.nodes;
  if (groups.size() != counts.size()) throw Failure("{} has other groups than its config.", text_of(script));
  for (size_t group = 0; group < groups.size(); ++group)
    groups[group].count = std::min(groups[group].count, counts[group]);
  source.overrides = lists_for(whole, seats_of(whole.hardware.nodes), seats_of(groups));
  std::erase_if(groups, [](const NodeGroup& group) { return group.count == 0; });
  if (groups.empty()) throw Failure("no other node is left.");

  Config config = checkpoint::load_run_config(source, ConfigUse::train, false);
  config.hardware.nodes = groups;
  config.launch.grow = false;
  if (!job_name.empty()) config.launch.slurm.try_emplace("job-name", job_name);
  Draft draft(config, false);
  keep_to_caches(draft);
  const JobFiles files = draft.files();
  files.write();
  return {files.script_file, files.script.arguments()};
}

ExitStatus submit(const Arguments& arguments) {
  const bool fresh = arguments.has("fresh");
  const bool is_dry_run = arguments.has("dry-run");
  if (fresh && is_dry_run)
    throw InputError("ballast submit: --fresh moves the old run aside now, which --dry-run doesn't. Use one of them.");
  std::vector<Draft> drafts = draft_runs(arguments);
  for (Draft& draft : drafts) draft.profiles = arguments.has("profile");
  if (is_dry_run) {
    std::ranges::for_each(drafts, print_script);
    return ExitStatus::done;
  }

  // Nothing is queued until every run has passed. That includes the runs that are left alone, since new runs on
  // changed data couldn't be compared with them. Runs with the same data find it in the cache.
  for (Draft& draft : drafts) {
    if (!draft.is_left_alone) {
      require_no_job(draft.config.output_dir);
      require_no_other_job(draft.config.output_dir);
    }
    check_resumable(draft.completed, fresh,
                    fetch_and_prepare(draft.completed, *draft.model, arguments.has("prepare-in-job")));
    keep_to_caches(draft);
  }
  for (const Draft& draft : drafts) {
    if (draft.is_left_alone) continue;
    fs::path followed = draft.config.output_dir;
    if (arguments.has("sweep")) {
      followed = followed.parent_path();
      add_to_sweep(followed, draft.config.output_dir.filename());
    }
    const JobFiles files = draft.files();
    drop_variables_of_false_options(files.script);
    const std::string id = enqueue(draft.config, files, fresh);
    log::info("Submitted job {}. Follow it with: ballast status {}", id, slurm::shell_word(text_of(followed)));
    fmt::print("{}\n", id);
  }
  return ExitStatus::done;
}

}  // namespace ballast
