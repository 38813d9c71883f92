#include "launcher/advise/advise.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "checkpoint/run_rules.h"
#include "checkpoint/start.h"
#include "io/config/scalars.h"
#include "io/json.h"
#include "io/progress.h"
#include "io/text_table.h"
#include "launcher/advise/ways.h"
#include "launcher/submit/submit.h"
#include "trainer/model/sources.h"
#include "trainer/plan/hardware.h"

namespace ballast {
namespace {

struct Advice {
  RunLength length;
  std::vector<Way> ways;
  std::vector<std::string> notes;
};

void check_leaves_choice(const Config& config) {
  if (config.hardware.device == DeviceKind::cpu)
    throw InputError("{}: `device` is cpu, and advise chooses between GPUs. Remove it.", text_of(config.file));
  for (const auto& [name, value] : config.launch.slurm)
    if (value != "false" && (name.starts_with("gpus") || name.starts_with("ntasks") ||
                             (name == "gres" && value.find("gpu") != std::string::npos)))
      throw InputError("{}: slurm.{} fixes the GPUs or the tasks, which advise is to choose. Remove it.",
                       text_of(config.file), name);
  if (!config.hardware.nodes.empty()) cluster_hardware(config);  // which refuses a GPU that it doesn't know
}

RunLength length_of(const Config& config, const Architecture& model) {
  if (config.loop.max_steps || config.data.datasets.empty()) return {config.loop.max_steps};
  return {.rows = prepare_data_for(model, for_login_node(config), fetch_model(config, hub::Parts::tokenizer))
                      .train.row_count()};
}

std::string as_config(const NodeGroup& it) {
  std::string fields = fmt::format("count: {}, gpus: {}, gpu: {}, host_memory: {}", it.count, it.gpus, it.gpu,
                                   config::write_size(it.host_memory));
  for (const auto& [key, size] : {std::pair("device_memory", it.device_memory), {"local_disk", it.local_disk}})
    if (size) fields += fmt::format(", {}: {}", key, config::write_size(*size));
  if (it.cpus) fields += fmt::format(", cpus: {}", *it.cpus);
  for (const auto& [key, text] :
       {std::pair("partition", it.partition), {"constraint", it.constraint}, {"gres", it.gres}, {"time", it.time}})
    if (!text.empty()) fields += fmt::format(", {}: {}", key, config::write_string(text));
  return fmt::format("cluster:\n  nodes:\n    - {{{}}}\n", fields);
}

std::string as_json(const Advice& advice, const Way* best) {
  Json ways = Json::array();
  for (const Way& way : advice.ways)
    ways.push_back({{"partition", way.nodes.partition},
                    {"gpu", way.nodes.gpu},
                    {"nodes", way.nodes.count},
                    {"gpus", way.gpus()},
                    {"global_batch_size", way.global_batch_size},
                    {"steps", way.steps},
                    {"settings", way.settings},
                    {"estimate", {{"hours", way.seconds() / 3600}, {"gpu_hours", way.gpu_seconds() / 3600}}},
                    {"seconds_to_start", way.wait ? Json(*way.wait) : Json()},
                    {"refusal", way.refusal.empty() ? Json() : Json(way.refusal)},
                    {"config", as_config(way.nodes)}});
  const Json json{
      {"ways", ways}, {"chosen", best != nullptr ? Json(best - advice.ways.data()) : Json()}, {"notes", advice.notes}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string start_of(const Way& way) {
  if (!way.refusal.empty()) return "refused";
  if (!way.wait) return "unknown";
  return *way.wait < 60 ? "now" : "in " + format_duration(*way.wait);
}

std::string as_text(const Advice& advice, const Way* best) {
  Table table{{"", "Partition", "GPUs", "Nodes", "Rows a step", "Hours", "GPU-hours", "Start"}};
  for (const Way& way : advice.ways)
    table.push_back({&way == best ? "*" : "", way.nodes.partition.empty() ? "-" : way.nodes.partition,
                     fmt::format("{} x {}", way.gpus(), way.nodes.gpu), std::to_string(way.nodes.count),
                     std::to_string(way.global_batch_size), fmt::format("{:.2f}", way.seconds() / 3600),
                     fmt::format("{:.2f}", way.gpu_seconds() / 3600), start_of(way)});
  std::string text;
  if (!advice.ways.empty())
    text = aligned(table) + "\nEach of these fits. The hours are estimates, and the start is Slurm's own guess.\n";
  for (const std::string& note : advice.notes) text += log::printable(note) + "\n";
  if (best == nullptr) return text;
  return text + fmt::format("\n# The way marked *. Put it in the config, in place of any cluster.nodes there.\n{}",
                            as_config(best->nodes));
}

void add_notes(Advice& advice, const Config& config) {
  const auto& ways = advice.ways;
  if (!advice.length.is_known())
    advice.notes.emplace_back("The config has neither max_steps nor data, so the hours are for 1,000 steps.");
  if (std::ranges::adjacent_find(ways, std::not_equal_to(), &Way::global_batch_size) != ways.end())
    advice.notes.push_back(fmt::format(
        "The rows of a step follow the number of GPUs, so these ways learn differently{}. Set global_batch_size to "
        "make them the same.",
        config.loop.max_steps ? ", and from different amounts of data" : ""));
  for (const Way& way : ways)
    if (!way.refusal.empty())
      advice.notes.push_back(fmt::format("Slurm refuses {} x {}: {}", way.gpus(), way.nodes.gpu, way.refusal));
}

}  // namespace

ExitStatus advise(const Arguments& arguments) {
  Config config = checkpoint::load_run_config(arguments.config_source(), ConfigUse::plan, false);
  check_leaves_choice(config);
  use_caches_of(config);
  const Offers offers = offers_for(config);
  if (offers.all.empty())
    throw InputError(
        "{}Slurm lists no usable node with a GPU that Ballast knows{}. Describe the nodes in cluster.nodes.",
        fmt::format("{}", fmt::join(offers.notes + Words{""}, "\n")),
        config.launch.slurm.contains("partition") ? " in slurm.partition" : "");
  if (const int64_t resumed = checkpoint::resumed_global_batch(config, false); resumed > 0)
    config.loop.global_batch_size = resumed;
  const Architecture model = describe_model(config, fetch_model(config, hub::Parts::config));
  Advice advice{.length = length_of(config, model), .notes = offers.notes};
  for (const Offer& offer : offers.all)
    std::ranges::move(ways_on(offer, config, model, advice.length, advice.notes), std::back_inserter(advice.ways));
  add_notes(advice, config);
  const Way* best = best_of(advice.ways);
  fmt::print("{}", (arguments.has("json") ? as_json : as_text)(advice, best));
  std::fflush(stdout);
  if (advice.ways.empty()) throw Error(ExitStatus::does_not_fit, "The job fits none of these nodes.");
  if (best == nullptr) throw Failure("Slurm refuses every way. Check the config's `slurm`, such as its account.");
  return ExitStatus::done;
}

}  // namespace ballast
