#include "trainer/inference/evaluate.h"

#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "io/data/source.h"
#include "io/log.h"
#include "io/progress.h"
#include "io/text_table.h"
#include "trainer/inference/loaded_model.h"

namespace ballast {
namespace {

// Each rank takes about this many tokens at a time, which keeps a GPU busy between two gathers of the weights.
constexpr int64_t tokens_at_once = 16384;

// The run's first data set, with this file in its place, and all of the file in use.
DatasetConfig in_format_of(DatasetConfig dataset, const std::string& file) {
  std::error_code absent;
  dataset.path = fs::exists(file, absent) ? fs::absolute(file) : fs::path(file);
  dataset.data_files.clear();
  dataset.name = dataset.revision = dataset.split = "";
  dataset.file_type.reset();
  dataset.weight.reset();
  dataset.shards = dataset.shard_index = std::nullopt;
  return dataset;
}

std::vector<EvaluationSet> sets_of_files(Config config, const TrainedModel& model,
                                         const std::vector<std::string>& files, int64_t vocab_size,
                                         hub::Lookup lookup) {
  DataConfig& data = config.data;
  if (data.datasets.empty())
    throw InputError(
        "{} doesn't say what format its data has. Add --set 'datasets=[{{path: FILE, type: chat_template}}]', with the "
        "type that fits.",
        text_of(config.file));
  std::vector<DatasetConfig> datasets(files.size());
  std::ranges::transform(files, datasets.begin(),
                         [&](const std::string& file) { return in_format_of(data.datasets.front(), file); });
  data.test_datasets.clear();
  data.val_set_size = 0;
  data.deduplicates = false;
  data.shuffle = true;
  data.sample_packing = true;  // which changes no loss, and takes fewer passes
  data.rules = Rules::current;
  std::vector<EvaluationSet> sets;
  sets.reserve(files.size());
  for (const std::string& name : short_names(datasets)) {
    data.datasets = {datasets[sets.size()]};
    // Of a folder or a data set on the hub, it is the test split that is meant, as in test_datasets.
    if (std::error_code absent; !fs::is_regular_file(data.datasets[0].path, absent)) {
      const Source source = find_source(data.datasets[0], "test", lookup);
      data.datasets[0].path = source.parts.at(0).files.at(0).path.parent_path();
      for (const DataFile& file : source.parts.at(0).files)
        data.datasets[0].data_files.push_back(fs::absolute(file.path));
      log::info("{} is read from {}", name, fmt::join(data.datasets[0].data_files, ", "));
    }
    const PreparedData prepared = prepare_data(config, model.files(), vocab_size, lookup);
    log::info("{}: {}", name, prepared.report.substr(0, prepared.report.rfind("\nTraining: ")));
    sets.push_back({name, prepared.train});
  }
  return sets;
}

std::vector<EvaluationSet> sets_of_run(const Config& config, const TrainedModel& model, int64_t vocab_size,
                                       hub::Lookup lookup) {
  if (!config.data.has_validation())
    throw InputError("{} has neither test_datasets nor val_set_size. Name the data to evaluate on with --data FILE.",
                     text_of(config.file));
  PreparedData prepared = prepare_data(config, model.files(), vocab_size, lookup);
  log::info("{}", prepared.report);
  if (!model.data_fingerprint().empty() && prepared.fingerprint != model.data_fingerprint())
    log::warning("The prepared data isn't that of the run, as its files or its settings have changed.{}",
                 config.data.val_set_size > 0 ? " The samples that are held out now may have been trained on." : "");
  return std::move(prepared.sets);
}

std::vector<EvaluationSet> open_sets(const World& world, const TrainedModel& model,
                                     const std::vector<std::string>& files, int64_t vocab_size) {
  Config config = model.config();
  config.data = model.data();
  std::vector<EvaluationSet> sets;
  const auto open = [&](hub::Lookup lookup) {
    sets = files.empty() ? sets_of_run(config, model, vocab_size, lookup)
                         : sets_of_files(config, model, files, vocab_size, lookup);
  };
  world.on_first([&] { open(hub::Lookup::latest); });
  world.agree([&] {
    if (!world.is_first()) open(hub::Lookup::cached);
  });
  std::string sizes;
  for (const auto& [name, data] : sets) sizes += fmt::format("{} {} ", data.row_count(), data.token_count());
  const std::string of_first = world.broadcast(sizes);
  world.agree([&] {
    if (sizes != of_first)
      throw InputError(
          "this rank reads other data than rank 0 does. Give all hosts the same files, at the same paths.");
  });
  return sets;
}

// Of preference data, only the preferred answers count. A row of several pairs may be too long for the job, so each of
// those answers gets a row to itself.
std::vector<Row> rows_to_score(const Row& stored, bool is_preference) {
  if (!is_preference) return {stored};
  std::vector<Row> rows;
  for (const Sample& sample : stored)
    if (!sample.is_rejected()) rows.push_back({sample});
  return rows;
}

std::optional<SetLoss> loss_of(const World& world, LoadedModel& model, const EvaluationSet& set, bool is_preference) {
  Progress progress("Evaluating " + set.name, Progress::Unit::count, set.data.row_count());
  std::array<double, 2> sums{};
  int64_t tokens = 0;
  int64_t samples = 0;
  std::vector<Row> batch;
  const auto score = [&] {
    const LossTotals own = model.passes().evaluate(std::exchange(batch, {}));
    sums = {sums[0] + own.loss, sums[1] + own.correct};
  };
  for (int64_t number = 0; number < set.data.row_count(); progress.update(++number)) {
    for (Row& row : rows_to_score(set.data.row(number), is_preference)) {
      tokens += count_labels(row);
      samples += std::ssize(row);
      batch.push_back(std::move(row));
      if (std::ssize(batch) == model.job().global_batch_size()) score();
    }
  }
  if (!batch.empty()) score();
  world.sum(sums);
  if (tokens == 0) return {};
  if (!std::isfinite(sums[0]))
    throw SharedError(ExitStatus::failed,
                      fmt::format("The loss on {} isn't finite. Try --device cpu, which computes in fp32.", set.name));
  return SetLoss{set.name, sums[0] / static_cast<double>(tokens), sums[1] / static_cast<double>(tokens), tokens,
                 samples};
}

}  // namespace

std::vector<SetLoss> evaluate(const World& world, const ModelChoice& choice, const std::vector<std::string>& files) {
  const std::unique_ptr<TrainedModel> source = TrainedModel::open(world, choice);
  const DataConfig& data = source->config().data;
  Survey survey(world, source->config());
  std::optional<Job> job;
  world.agree([&] { job.emplace(source->job(data.sequence_len, 1, survey.hardware, {})); });
  const std::vector<EvaluationSet> sets = open_sets(world, *source, files, job->model.vocab_size());
  if (data.preference)
    log::info(
        "For preference data, this is the usual loss of the preferred answers' tokens, and not that of the objective.");

  int64_t most_rows = 1;
  for (const EvaluationSet& set : sets)
    most_rows = std::max(most_rows, data.preference ? set.data.sample_count() : set.data.row_count());
  job->config.loop.global_batch_size = std::min(most_rows, world.size() * divide_up(tokens_at_once, data.sequence_len));
  LoadedModel model(world, std::move(survey), *source, std::move(*job), "Lower sequence_len with --set");
  std::vector<SetLoss> losses;
  for (const EvaluationSet& set : sets) {
    if (const std::optional<SetLoss> loss = loss_of(world, model, set, data.preference.has_value())) {
      losses.push_back(*loss);
    } else {
      log::warning("{} is left out, as it has no token to evaluate.", set.name);
    }
  }
  return losses;
}

std::string losses_table(const std::vector<SetLoss>& losses) {
  Table table{{"set", "loss", "perplexity", "token accuracy", "tokens", "samples"}};
  table.reserve(losses.size() + 1);
  for (const SetLoss& it : losses)
    table.push_back({it.name, fmt::format("{:.4f}", it.loss), fmt::format("{:.2f}", std::exp(it.loss)),
                     fmt::format("{:.1f}%", 100 * it.token_accuracy), std::to_string(it.tokens),
                     std::to_string(it.samples)});
  return aligned(table);
}

std::string losses_json(const std::vector<SetLoss>& losses) {
  Json sets = Json::array();
  for (const SetLoss& it : losses)
    sets.push_back({{"name", it.name},
                    {"loss", it.loss},
                    {"perplexity", std::exp(it.loss)},
                    {"token_accuracy", it.token_accuracy},
                    {"tokens", it.tokens},
                    {"samples", it.samples}});
  return Json{{"sets", sets}}.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace ballast
