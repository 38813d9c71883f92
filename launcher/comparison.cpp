#include "launcher/comparison.h"

#include <nlohmann/json.hpp>
#include <set>

#include "launcher/status.h"
#include "launcher/sweep.h"

namespace ballast {
namespace {

using Settings = std::map<std::string, std::string>;

std::string value_in(const Settings& settings, const std::string& key) {
  return settings.contains(key) ? settings.at(key) : "null";
}

std::set<std::string> keys_that_differ(std::vector<Settings> runs) {
  std::erase(runs, Settings());  // those that haven't started
  std::set<std::string> keys;
  for (const Settings& one : runs)
    for (const auto& [key, value] : one)
      for (const Settings& other : runs)
        if (value_in(other, key) != value) keys.insert(key);
  keys.erase("output_dir");
  keys.erase("device_memory");  // a run records what happened to be free
  return keys;
}

std::string loss_in(const Json& loss) { return loss.is_number() ? fmt::format("{:.4f}", loss.get<double>()) : "-"; }

}  // namespace

Json compare_runs(const std::vector<fs::path>& folders) {
  std::vector<Settings> settings(folders.size());
  std::ranges::transform(folders, settings.begin(), settings_of_run);
  const std::set<std::string> keys = keys_that_differ(settings);
  Json comparison{{"runs", Json::array()}, {"best", nullptr}};
  Json lowest;
  for (size_t at = 0; at < folders.size(); ++at) {
    Json run = describe_run(folders[at]);
    run["folder"] = text_of(folders[at]);
    run["settings"] = Json::object();
    for (const std::string& key : keys)
      run["settings"][key] = settings[at].empty() ? Json() : Json(value_in(settings[at], key));
    if (const Json& loss = run["best_eval_loss"]; loss.is_number() && (lowest.is_null() || loss < lowest)) {
      lowest = loss;
      comparison["best"] = run["folder"];
    }
    comparison["runs"].push_back(std::move(run));
  }
  return comparison;
}

Table table_of(const Json& comparison) {
  const Json& runs = comparison["runs"];
  const auto parent_of = [](const Json& run) { return fs::path(run["folder"].get<std::string>()).parent_path(); };
  const bool are_siblings =
      std::ranges::all_of(runs, [&](const Json& it) { return parent_of(it) == parent_of(runs[0]); });
  Table table{{"Run", "State", "Step", "Loss", "Best evaluation loss", "Restarts"}};
  for (const auto& setting : runs[0]["settings"].items()) table[0].push_back(setting.key());
  for (const Json& run : runs) {
    const fs::path folder = run["folder"].get<std::string>();
    std::string best = loss_in(run["best_eval_loss"]);
    if (run["best_eval_step"].is_number()) best += " at step " + run["best_eval_step"].dump();
    if (run["folder"] == comparison["best"]) best += ", the lowest";
    table.push_back({text_of(are_siblings && folder.has_filename() ? folder.filename() : folder), run["state"],
                     run["step"].dump() + (run["total_steps"].is_null() ? "" : " of " + run["total_steps"].dump()),
                     loss_in(run["loss"]), best, std::to_string(run["restarts"].size())});
    for (const Json& value : run["settings"])
      table.back().push_back(value.is_null() ? "-" : fmt::format("{:.80}", value.get<std::string>()));
  }
  return table;
}

}  // namespace ballast
