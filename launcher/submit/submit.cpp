#include "launcher/submit/submit.h"

#include <fmt/ranges.h>

#include <boost/algorithm/string.hpp>
#include <numeric>
#include <set>

#include "checkpoint/claim.h"
#include "checkpoint/run_inputs.h"
#include "checkpoint/run_rules.h"
#include "checkpoint/start.h"
#include "io/config/scalars.h"
#include "io/data/prepared.h"
#include "io/host.h"
#include "io/hub/settings.h"
#include "io/log.h"
#include "io/run/run_state.h"
#include "launcher/frozen_config.h"
#include "launcher/growth/job_queue.h"
#include "launcher/situation.h"
#include "launcher/submit/job_files.h"
#include "launcher/submit/request.h"
#include "launcher/supervisor/hosts.h"
#include "launcher/sweep.h"
#include "trainer/model/model_notices.h"
#include "trainer/plan/advice.h"
#include "trainer/plan/calibration.h"
#include "trainer/plan/disk.h"
#include "trainer/plan/machine.h"
#include "trainer/plan/report.h"

namespace ballast {
namespace {

constexpr int64_t login_node_threads = 2;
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

// Compute nodes are often offline, and too dear to tokenise on.
std::optional<PreparedData> fetch_and_prepare(const Config& config, const Architecture& model, bool leaves_data) {
  const ModelSources sources = fetch_model(config, hub::Parts::weights);
  if (leaves_data) return {};
  PreparedData data = prepare_data_for(model, for_login_node(config), sources);
  log::info("{}", data.report);
  give_model_notices(model, config, sources, data.train);
  return data;
}

// The ranks check all of it, but only after the wait in the queue.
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

// A job that has been planned, and found to fit.
struct Draft {
  Draft(Config given, bool fresh);

  JobFiles files() const { return {config, groups, sizing, seconds_to_stop, exports, grows, profiles}; }

  Config config;     // frozen
  Config completed;  // with what the model settles
  std::optional<Architecture> model;
  std::vector<NodeGroup> groups;
  Sizing sizing;
  double seconds_to_stop = 0;
  Environment exports{{"BALLAST_DEFAULTS", ""}};  // they are in the frozen config
  bool grows = false;
  bool profiles = false;
  bool is_left_alone = false;  // it is a run of a sweep, and is complete or under way
};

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

Config config_to_submit(const ConfigSource& source, bool fresh) {
  Config config = checkpoint::load_run_config(source, ConfigUse::train, fresh);
  use_caches_of(config);
  return config;
}

// Whether the run in the draft's folder is complete, and the draft doesn't make it longer.
bool is_done(const Draft& draft, const Situation& now) {
  auto earlier = settings_of_run(draft.config.output_dir);
  auto wanted = settings_in(to_yaml(draft.config), draft.config.file);
  const std::string key = earlier["max_steps"] == "null" && wanted["max_steps"] == "null" ? "num_epochs" : "max_steps";
  const std::optional<double> had = config::number_of(earlier[key]);
  const std::optional<double> wants = config::number_of(wanted[key]);
  return now.name == "completed" && had && wants && *wants <= *had;
}

std::vector<Draft> draft_sweep(const Arguments& arguments) {
  const bool fresh = arguments.has("fresh");
  const std::vector<Variant> variants = variants_of(arguments.texts("sweep"), arguments.texts("set"));
  const auto source_of = [&](const Variant& variant) {
    ConfigSource source = arguments.config_source();
    source.overrides = source.overrides + variant.overrides;
    return source;
  };
  ConfigSource first = source_of(variants.front());
  first.is_quiet = true;
  const fs::path folder = fs::absolute(load_config(first, ConfigUse::train).output_dir);
  // A dry run leaves only its script there, which does no harm.
  if (fs::exists(folder / "config.resolved.yaml") || checkpoint::newest_in(folder) ||
      !RunState::read(folder).slurm_job.empty())
    throw InputError("{} holds a run of its own. Give the sweep another output_dir.", text_of(folder));
  std::vector<Draft> drafts;
  for (const Variant& variant : variants) {
    log::info("Planning {}", variant.name);
    ConfigSource source = source_of(variant);
    source.overrides.push_back("output_dir=" + config::write_string((folder / variant.name).native()));
    Draft draft(config_to_submit(source, fresh), fresh);
    if (!fresh && !arguments.has("dry-run") && holds_run(draft.config.output_dir)) {
      if (const Situation now(draft.config.output_dir); now.is_active() || is_done(draft, now)) {
        log::info("{} is {}, and is left as it is", variant.name, now.name);
        draft.is_left_alone = true;
      }
    }
    drafts.push_back(std::move(draft));
  }
  return drafts;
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
