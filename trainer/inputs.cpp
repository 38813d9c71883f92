#include "trainer/inputs.h"

#include <algorithm>
#include <sstream>

#include "checkpoint/run_inputs.h"
#include "checkpoint/run_rules.h"
#include "checkpoint/start.h"
#include "io/activity.h"
#include "io/hash.h"
#include "io/log.h"
#include "trainer/model/adapter.h"
#include "trainer/plan/advice.h"
#include "trainer/plan/offload_folder.h"

namespace ballast {
namespace {

// Ranks that read different files would train on in silence, or hang.
void require_same_on_all(const World& world, const Config& config, std::string_view what, const std::string& own) {
  const std::string first = world.broadcast(own);
  world.agree([&] {
    if (own != first)
      throw InputError("{}: this rank reads {} than rank 0 does. Give all hosts the same files, at the same paths.",
                       text_of(config.file), what);
  });
}

void note_launch_settings(const LaunchConfig& launch) {
  if (launch != LaunchConfig{.env = launch.env})
    log::info(
        "`slurm`, `elastic`, and all of `cluster` but `env`, are for `ballast submit` and `ballast launch`: they have "
        "no effect here.");
}

Config load_on_all(const World& world, const LaunchRequest& request) {
  ConfigSource source = request.source;
  world.on_first([&] {
    source.rules = checkpoint::rules_for(source, ConfigUse::train, [&](const fs::path& output_dir) {
      return request.starts_afresh(RunState::read(output_dir));
    });
  });
  source.rules = static_cast<Rules>(std::stoi(world.broadcast(std::to_string(static_cast<int>(source.rules)))));
  Config config;
  world.agree([&] { config = load_config(source, ConfigUse::train); });
  return config;
}

// The ranks share the reading. Returns all the checksums on the first.
std::map<std::string, std::string> checksums_of(const World& world, const WeightFiles& weights) {
  std::string own;
  world.agree([&] {
    for (const auto& [name, sum] : weights.checksums(world.rank(), world.size()))
      own += fmt::format("{} {}\n", sum, name);
  });
  std::map<std::string, std::string> all;
  for (const std::string& share : world.gather_to_first(own)) {
    std::istringstream lines(share);
    for (std::string sum, name; lines >> sum >> name;) all[name] = sum;
  }
  return all;
}

// Called before the model's files are first read and after they are last, so that all readers saw the same.
std::map<std::string, uint64_t> stamp_of(const fs::path& model_folder) {
  std::map<std::string, uint64_t> sums;
  for (const auto& [name, contents] : read_model_files(model_folder)) sums[name] = checksum(contents);
  return sums;
}

}  // namespace

Inputs open_inputs(const World& world, const LaunchRequest& request) {
  Config config = load_on_all(world, request);
  require_same_on_all(world, config, "other settings", to_yaml(config));
  if (!request.is_supervised) note_launch_settings(config.launch);
  const Survey survey(world, config);
  activity.phase = Phase::preparing;

  ModelSources sources;
  std::map<std::string, uint64_t> model_stamp;
  int64_t resumed_batch = 0;
  const auto check_and_fetch = [&] {
    if (const auto problem = std::ranges::find_if_not(survey.disk_problems, &std::string::empty);
        problem != survey.disk_problems.end())
      report_useless_folder(config, *problem);
    const bool fresh = request.starts_afresh(RunState::read(config.output_dir));
    checkpoint::check_run_folder(config.output_dir, fresh);
    checkpoint::check_inputs_are_safe(config, fresh);
    resumed_batch = checkpoint::resumed_global_batch(config, fresh);
    Config early = config;
    if (resumed_batch > 0) {
      early.loop.global_batch_size = resumed_batch;
      log::info("The run in {} keeps its global batch of {} rows", text_of(config.output_dir), resumed_batch);
    }
    const Architecture model = describe_model(early, fetch_model(config, hub::Parts::config));
    if (const Job job(early, model, survey.hardware); !can_fit(job)) refuse_to_start(job, make_plan(job));
    sources = fetch_model(config, hub::Parts::weights);
    model_stamp = stamp_of(sources.model);
  };
  try {
    world.on_first(check_and_fetch);
  } catch (const SharedError& error) {
    const bool needs_disks = error.status() == ExitStatus::does_not_fit || insists_on_disk(config);
    if (request.is_supervised && needs_disks) survey.blame_lost_disks(world);
    throw;
  }
  sources = {world.broadcast(sources.model), world.broadcast(sources.adapter)};
  resumed_batch = std::stoll(world.broadcast(std::to_string(resumed_batch)));
  if (resumed_batch > 0) config.loop.global_batch_size = resumed_batch;

  std::optional<Inputs> inputs;
  world.agree([&] {
    Architecture model = describe_model(config, sources);
    InitialWeights weights(sources, model, config);
    model.weight_type = weights.base_type(model);
    model.file_layout = weights.file_layout();
    model.other_models_bytes = weights.other_models_bytes(model);
    inputs.emplace(Inputs{Job(config, std::move(model), survey.hardware), survey.setup_of(world.rank(), config),
                          survey.links, sources, std::move(weights)});
    inputs->weights.check(inputs->job);
  });
  inputs->base_checksums = checksums_of(world, inputs->weights.base());
  const auto open_data = [&](hub::Lookup lookup) {
    inputs->data = prepare_data_for(inputs->job.model, config, sources, lookup);
  };
  world.on_first([&] {
    inputs->base_fingerprint = inputs->weights.base().fingerprint();
    if (needs_reference(config) && !sources.adapter.empty())
      inputs->adapter_checksum = Fingerprint().add_contents(adapter_weights_file(sources.adapter)).hex();
    open_data(hub::Lookup::latest);
    inputs->attachments.model_files = files_to_carry(inputs->job.model, config, sources);
    if (stamp_of(sources.model) != model_stamp)
      throw InputError("the config or the tokenizer in {} changed while the run was starting. Run the command again.",
                       text_of(sources.model));
  });
  world.agree([&] {
    if (!world.is_first()) open_data(hub::Lookup::cached);
  });
  require_same_on_all(world, config, "other data", inputs->data.fingerprint);
  return std::move(*inputs);
}

}  // namespace ballast
