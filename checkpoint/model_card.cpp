#include "checkpoint/model_card.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/format.h"
#include "checkpoint/run_folder.h"
#include "io/config/stored.h"
#include "io/json.h"
#include "io/log.h"
#include "io/run/metrics.h"

namespace ballast::checkpoint {
namespace {

// Users' text goes into a code span, so that no Markdown or HTML in it takes effect.
std::string code(std::string_view text) {
  std::string plain = log::printable(text);
  std::ranges::replace(plain, '`', '\'');
  std::ranges::replace(plain, '\n', ' ');
  return "`" + plain + "`";
}

// A card is made to be handed on, so it names a local file or folder without the place where that lay.
std::string public_name(const fs::path& path) {
  if (!path.is_absolute()) return path;
  return path.has_filename() ? path.filename() : path.parent_path().filename();
}

std::string names_of(const std::vector<DatasetConfig>& datasets) {
  std::vector<std::string> names(datasets.size());
  std::ranges::transform(datasets, names.begin(), [](const DatasetConfig& it) {
    std::string name = public_name(it.path);
    for (const std::string& part : {it.name, it.split}) name += part.empty() ? "" : " " + part;
    for (const std::string& file : it.data_files) name += " " + public_name(file);
    return code(name);
  });
  return fmt::to_string(fmt::join(names, ", "));
}

std::string data_section(const DataConfig& data) {
  std::string text = "\n## Data\n\nThe model was trained on " + names_of(data.datasets) + ".";
  if (!data.test_datasets.empty()) text += " It was evaluated on " + names_of(data.test_datasets) + ".";
  if (data.val_set_size > 0)
    text += fmt::format(" `val_set_size: {}` held some samples out for evaluation.", data.val_set_size);
  return text + "\n";
}

std::string settings_section(const RunInfo& run) {
  std::string text = fmt::format("\n## Settings\n\n- `global_batch_size: {}`\n", run.global_batch_size);
  for (const std::string key :
       {"sequence_len", "sample_packing", "rl", "adapter", "lora_r", "lora_alpha", "lora_dropout", "optimizer",
        "learning_rate", "lr_scheduler", "warmup_steps", "warmup_ratio", "weight_decay", "seed"})
    if (const auto found = run.settings.find(key); found != run.settings.end() && found->second != "null")
      text += "- " + code(key + ": " + found->second) + "\n";
  return text;
}

// The losses that the run last logged, up to the checkpoint's step. A checkpoint that has left its run's folder knows
// only its own evaluation loss.
std::string losses_section(const Reader& reader) {
  const RunPosition& position = reader.manifest().position;
  std::map<std::string, std::pair<double, int64_t>> last;
  if (position.eval_loss) last["eval_loss"] = {*position.eval_loss, position.step};
  // A checkpoint that was copied into another run's folder mustn't take that run's losses.
  const fs::path folder = reader.folder() / "..";
  const bool is_at_home = std::ranges::all_of(list_checkpoints(folder), [&](const fs::path& other) {
    try {
      return read_index(other).manifest.run.id == reader.manifest().run.id;
    } catch (const InputError&) {
      return true;
    }
  });
  for_metrics(folder, [&](const Json& line) {
    if (!is_at_home || line["step"] > position.step) return;
    for (const auto& [key, value] : line.items())
      if (key.ends_with("loss") && value.is_number()) last[key] = {value.get<double>(), line["step"].get<int64_t>()};
  });
  std::string text = last.empty() ? "" : "\n## Losses\n\n";
  for (const auto& [key, entry] : last)
    text += fmt::format("- {} was {:.4f} at step {}.\n", code(key), entry.first, entry.second);
  return text;
}

std::optional<Config> config_of(const Reader& reader) {
  try {
    reader.attachment("config.yaml");  // which verifies the file
    return load_stored_config(reader.folder() / "config.yaml", reader.manifest().run.rules);
  } catch (const InputError& error) {
    log::warning("The result gets no {}, as the checkpoint's config can't be read: {}", settings_file, error.what());
    return {};
  }
}

}  // namespace

void describe_result(const Reader& reader, bool is_merged, const fs::path& folder) {
  const RunInfo& run = reader.manifest().run;
  const RunPosition& position = reader.manifest().position;
  const bool is_adapter = run.adapter && !is_merged;
  std::string card = fmt::format("---\nlibrary_name: {}\npipeline_tag: text-generation\ntags: [ballast]\n",
                                 is_adapter ? "peft" : "transformers");
  if (!fs::path(run.base_model).is_absolute())
    card += "base_model: " + Json(run.base_model).dump() + "\n";  // the hub refuses a path
  const std::string_view model_kind = run.adapter ? "a model with a merged LoRA adapter" : "a fine-tuned model";
  card += fmt::format(
      "---\n\n# A fine-tune of {0}\n\nThis is {1}. Ballast trained it from {0}{2}, and saved it at step {3} of {4}.\n",
      code(public_name(run.base_model)), is_adapter ? "a LoRA adapter for PEFT" : model_kind,
      run.base_revision.empty() ? "" : " at revision " + code(run.base_revision), position.step, position.total_steps);
  const std::optional<Config> config = config_of(reader);
  if (config) card += data_section(config->data);
  card += settings_section(run);
  if (config) {
    card += fmt::format("\n[{0}]({0}) has all the settings.\n", settings_file);
    Config portable = without_machines(*config);
    portable.output_dir = Config().output_dir;  // so that training with these settings doesn't write into the old run
    File::create(folder / settings_file).write(to_yaml(portable));
  }
  File::create(folder / card_file).write(card + losses_section(reader));
}

}  // namespace ballast::checkpoint
