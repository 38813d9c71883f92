#include "checkpoint/start.h"
#include "io/config/scalars.h"
#include "io/log.h"
#include "launcher/situation.h"
#include "launcher/submit/draft.h"
#include "launcher/sweep.h"

namespace ballast {
namespace {

// Whether the run in the draft's folder is complete, and the draft doesn't make it longer.
bool is_done(const Draft& draft, const Situation& now) {
  auto earlier = settings_of_run(draft.config.output_dir);
  auto wanted = settings_in(to_yaml(draft.config), draft.config.file);
  const std::string key = earlier["max_steps"] == "null" && wanted["max_steps"] == "null" ? "num_epochs" : "max_steps";
  const std::optional<double> had = config::number_of(earlier[key]);
  const std::optional<double> wants = config::number_of(wanted[key]);
  return now.name == "completed" && had && wants && *wants <= *had;
}

}  // namespace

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

}  // namespace ballast
