#include "io/config/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "io/config/reading.h"
#include "io/config/stored.h"
#include "io/error.h"
#include "io/log.h"

namespace ballast {
namespace {

using config::Layer;
using config::Reading;
using config::Value;

Value read_defaults(Reading& reading, Rules rules) {
  const char* path = std::getenv("BALLAST_DEFAULTS");
  if (path == nullptr || *path == '\0') return {};
  try {
    return config::read_document(path, Layer::defaults, reading.problems, rules);
  } catch (const InputError& error) {
    throw InputError("BALLAST_DEFAULTS: {}", error.what());
  }
}

Value read_layers(const ConfigSource& source, Reading& reading, bool has_defaults) {
  Value root = has_defaults ? read_defaults(reading, source.rules) : Value();
  config::overlay(root, config::read_document(source.file, Layer::file, reading.problems, source.rules));
  reading.file = root.place;
  for (const std::string& assignment : source.overrides) {
    config::apply_override(root, assignment, reading.file.origin->folder, reading.problems);
  }
  return root;
}

void note_included_files(const Value& value, std::vector<fs::path>& files) {
  for (const Value& item : value.items) note_included_files(item, files);
  if (!value.is(Value::Kind::scalar) || (value.key != "chat_template_jinja" && value.key != "deepspeed")) return;
  if (value.text.find_first_of("{\n") == std::string::npos) files.emplace_back(config::read_input_path(value, false));
}

void add_problem_of_model(const ConfigSource& source, const Config& settings, Reading& reading) {
  try {
    if (source.check_model) source.check_model(settings);
  } catch (const InputError& error) {
    reading.refuse("base_model", error.what());
  }
}

void retune(Config& settings) {
  // The micro-batch and the ranks that share a row are factors of the default global batch, which affects the result.
  if (!settings.loop.global_batch_size) {
    settings.loop.gradient_accumulation_steps *= settings.tuning.micro_batch_size.value_or(1);
    if (settings.tuning.context_parallel_size.value_or(1) > 1)
      settings.loop.tensor_parallel_size = settings.tuning.context_parallel_size;
  }
  settings.tuning = {};
}

}  // namespace

bool is_module_name(std::string_view name) {
  return std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; });
}

// A dot stands for itself there, unless a plus follows it.
std::string unfreezing_regex(std::string_view pattern) {
  std::string regex;
  for (size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] == '.' && !pattern.substr(at).starts_with(".+") && !regex.ends_with('\\')) regex += '\\';
    regex += pattern[at];
  }
  return regex;
}

namespace {

Config load(const ConfigSource& source, ConfigUse use, bool has_defaults) {
  Reading reading;
  config::Draft draft;
  const Value root = read_layers(source, reading, has_defaults);
  config::read_keys(root, config::key_table(draft), reading);
  Config settings = config::resolve(std::move(draft), use, reading);
  if (!reading.problems.empty()) add_problem_of_model(source, settings, reading);
  reading.problems.throw_if_any();
  settings.file = fs::absolute(source.copied_from.empty() ? source.file : source.copied_from);
  settings.data.rules = source.rules;
  note_included_files(root, settings.included_files);
  if (source.retune) retune(settings);

  if (!reading.done_another_way.empty() && !source.is_quiet)
    log::info(
        "Ballast doesn't split the model as {} would. It trains the same result, on the same global batch, by sharding "
        "the state and by sharing rows between ranks.",
        fmt::join(reading.done_another_way, " and "));
  std::string names;
  for (const std::string& name : reading.without_effect) names += (names.empty() ? "" : ", ") + name;
  if (names.empty() || source.is_quiet) return settings;
  log::info("These settings have no effect here: {}.", names);
  if (std::ranges::count(reading.without_effect, "wandb_project") > 0)
    log::info("Ballast sends nothing to W&B. To see the run there, use `wandb sync -p PROJECT {}`{}.",
              text_of(settings.output_dir / "tensorboard"),
              settings.loop.use_tensorboard ? "" : ", and set use_tensorboard");
  return settings;
}

}  // namespace

Config load_config(const ConfigSource& source, ConfigUse use) { return load(source, use, true); }

Config load_stored_config(const fs::path& file, Rules rules, const std::vector<std::string>& overrides) {
  return load({.file = file, .overrides = overrides, .is_quiet = true, .rules = rules}, ConfigUse::plan, false);
}

Config without_machines(Config config) {
  config.tuning = {};
  config.hardware = {};
  config.launch = {};
  config.data.prepared_path.clear();
  config.data.processes.reset();
  config.loop.resume_from.clear();
  return config;
}

}  // namespace ballast
