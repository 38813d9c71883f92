#include "launcher/report/report.h"

#include <nlohmann/json.hpp>

#include "checkpoint/run_folder.h"
#include "checkpoint/start.h"
#include "io/progress.h"
#include "io/run/metrics.h"
#include "launcher/comparison.h"
#include "launcher/report/chart.h"
#include "launcher/status.h"
#include "launcher/sweep.h"

namespace ballast {
namespace {

using html::escaped;
using html::Mark;

constexpr std::string_view page_start = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --line: #2a78d6; --restart: #d6452a; --checkpoint: #1b9e6b; --faint: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1, td { overflow-wrap: anywhere; } h1 { font-size: 1.5em; } h2 { font-size: 1.15em; margin-top: 1.8em; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 1.2em; }
figure { margin: 0; } figcaption { font-weight: 600; } figcaption span { font-weight: 400; opacity: .7; }
svg text { font-size: 12px; fill: currentColor; opacity: .7; } circle { fill: var(--line); }
polyline { fill: none; stroke: var(--line); stroke-width: 1.6; } .range { stroke: var(--line); opacity: .25; }
.grid { stroke: var(--faint); } .restart { color: var(--restart); } .checkpoint { color: var(--checkpoint); }
path.restart, path.checkpoint { stroke: currentColor; stroke-width: 1.5; } path.checkpoint { stroke-dasharray: 2 4; }
table { border-collapse: collapse; } th, td { text-align: left; padding: .25em 1.5em .25em 0; vertical-align: top; }
tr { border-bottom: 1px solid var(--faint); } td:first-child { white-space: nowrap; }
.memory { width: 12em; } .swatch { color: var(--line); } .wide { overflow-x: auto; } .wide td { overflow-wrap: normal; }
</style>
)";

std::string row_of(const std::vector<std::string>& cells, std::string_view tag = "td") {
  std::string row = "<tr>";
  for (const std::string& cell : cells) row += fmt::format("<{0}>{1}</{0}>", tag, cell);
  return row + "</tr>\n";
}

std::string text_in(const Json& value) { return escaped(value.is_string() ? value.get<std::string>() : value.dump()); }

std::string overview(const Json& status, const std::optional<checkpoint::Start>& newest) {
  std::string rows;
  if (newest) rows += row_of({"Model", escaped(newest->manifest.run.base_model)});
  for (const auto& [label, key] : {std::pair("State", "state"),
                                   {"Error", "error"},
                                   {"Step", "step"},
                                   {"Steps in all", "total_steps"},
                                   {"Ranks", "ranks"},
                                   {"Slurm job", "slurm_job"}})
    if (!status[key].is_null()) rows += row_of({label, text_in(status[key])});
  return "<table>" + rows + "</table>\n";
}

std::vector<Mark> marks_of(const fs::path& folder, const Json& status, const std::optional<checkpoint::Start>& newest) {
  std::vector<Mark> marks;
  if (newest)
    for (const checkpoint::Saved& saved : checkpoint::whole_checkpoints(folder, newest->manifest.run.id))
      marks.push_back(
          {saved.step, "checkpoint", text_of(saved.path.filename()) + (saved.requested ? "" : ", for recovery")});
  for (const Json& restart : status["restarts"])
    marks.push_back({restart["step"], "restart",
                     fmt::format("{}: {}", restart["time"].get<std::string>(), restart["cause"].get<std::string>())});
  std::ranges::stable_sort(marks, {}, &Mark::step);
  return marks;
}

constexpr auto shown =
    std::to_array<std::pair<const char*, const char*>>({{"loss", "Loss"},
                                                        {"eval_loss", "Evaluation loss"},
                                                        {"learning_rate", "Learning rate"},
                                                        {"grad_norm", "Gradient norm"},
                                                        {"tokens_per_second", "Tokens a second"},
                                                        {"token_accuracy", "Token accuracy"},
                                                        {"reward_accuracy", "Reward accuracy"},
                                                        {"eval_reward_accuracy", "Reward accuracy in evaluation"},
                                                        {"chosen_reward", "Reward of chosen answers"},
                                                        {"rejected_reward", "Reward of rejected answers"}});

using Curves = std::map<std::string, std::vector<html::Point>>;  // by the metric's key

Curves curves_of(const fs::path& folder) {
  Curves series;
  for_metrics(folder, [&](const Json& line) {
    for (const auto& [key, title] : shown)
      if (line.contains(key) && line[key].is_number()) series[key].push_back({line["step"], line[key]});
  });
  return series;
}

std::string charts(const fs::path& folder, int64_t last_step, const std::vector<Mark>& marks) {
  Curves series = curves_of(folder);
  for (const auto& [key, points] : series)
    last_step = std::max(last_step, static_cast<int64_t>(std::ranges::max(points, {}, &html::Point::step).step));
  std::string figures;
  for (const auto& [key, title] : shown)
    if (series.contains(key) || std::string_view(key).find("reward") == std::string_view::npos)
      figures += html::chart(title, series[key], last_step, marks);
  return R"(<h2>By step</h2><p>Lines mark <span class="restart">restarts</span> and, dotted, the )"
         R"(<span class="checkpoint">checkpoints</span> that are kept.</p><div class="charts">)" +
         figures + "</div>\n";
}

std::string time_line(const std::vector<Mark>& marks) {
  std::string rows;
  for (const Mark& mark : marks)
    rows += row_of(
        {std::to_string(mark.step), fmt::format(R"(<span class="{0}">{0}</span>)", mark.kind), escaped(mark.text)});
  return "<h2>Time line</h2>" + (rows.empty() ? "<p>No checkpoint or restart yet.</p>"
                                              : "<table>" + row_of({"Step", "What", ""}, "th") + rows + "</table>");
}

std::string memory(const fs::path& folder) {
  const fs::path file = folder / "summary.json";
  const Json ranks = fs::exists(file) ? read_json_object(file).value("ranks", Json::array()) : Json::array();
  if (ranks.empty()) return "<h2>Memory</h2><p>The ranks report their peaks when the run ends or is stopped.</p>\n";
  std::string rows = row_of({"Rank", "Device: peak of planned", "", "Host: peak of planned", ""}, "th");
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto bytes = [&](std::string_view kind, std::string_view place) {
      return ranks[rank].value(fmt::format("{}_{}_bytes", kind, place), int64_t{0});
    };
    const auto figures = [&](std::string_view place) {
      return fmt::format("{} of {}", format_bytes(bytes("peak", place)), format_bytes(bytes("planned", place)));
    };
    const auto bar = [&](std::string_view place) {
      return fmt::format(R"(<progress class="memory" value="{}" max="{}"></progress>)", bytes("peak", place),
                         bytes("planned", place));
    };
    rows += row_of({std::to_string(rank), figures("device"), bar("device"), figures("host"), bar("host")});
  }
  return "<h2>Memory</h2><table>" + rows + "</table>\n";
}

std::string one_run(const fs::path& folder) {
  const Json status = describe_run(folder);
  const std::optional<checkpoint::Start> newest = checkpoint::newest_in(folder);
  const std::vector<Mark> marks = marks_of(folder, status, newest);
  const int64_t last_step = std::max(status["step"].get<int64_t>(), marks.empty() ? 0 : marks.back().step);
  return overview(status, newest) + charts(folder, last_step, marks) + memory(folder) + time_line(marks);
}

std::string several_runs(const std::vector<fs::path>& folders) {
  const Table table = table_of(compare_runs(folders));
  std::string rows;
  for (size_t row = 0; row < table.size(); ++row) {
    std::vector<std::string> cells(table[row].size());
    std::ranges::transform(table[row], cells.begin(), escaped);
    if (row > 0)
      cells[0].insert(0, fmt::format(R"(<span class="swatch" {}>&#9632;</span> )", html::colour_of(row - 1)));
    rows += row_of(cells, row == 0 ? "th" : "td");
  }
  std::vector<Curves> runs(folders.size());
  std::ranges::transform(folders, runs.begin(), curves_of);
  std::string figures;
  for (const auto& [key, title] : shown) {
    std::vector<html::Series> series;
    series.reserve(runs.size());
    for (size_t run = 0; run < runs.size(); ++run) series.push_back({table[run + 1][0], std::move(runs[run][key])});
    if (std::ranges::any_of(series, [](const html::Series& it) { return !it.points.empty(); }))
      figures += html::comparison_chart(title, series);
  }
  return fmt::format(R"(<div class="wide"><table>{}</table></div><h2>By step</h2><div class="charts">{}</div>)", rows,
                     figures);
}

}  // namespace

ExitStatus report(const Arguments& arguments) {
  const fs::path folder = arguments.operand();
  const bool has_one_folder = arguments.operands().size() == 1;
  const fs::path output =
      arguments.text("output").value_or(has_one_folder ? folder / "report.html" : "comparison.html");
  if (std::error_code absent; output.extension() != ".html" && fs::exists(output, absent))
    throw InputError("{} exists, and isn't an .html file. Name another.", text_of(output));
  const std::vector<fs::path> runs = runs_at(arguments.operands());
  const std::string title =
      has_one_folder ? text_of(fs::canonical(folder).filename()) : fmt::format("{} runs", runs.size());
  write_atomically(output, fmt::format("{0}<title>{1}</title>\n<h1>{1}</h1>\n{2}</html>\n", page_start, escaped(title),
                                       has_one_folder && !is_sweep(folder) ? one_run(folder) : several_runs(runs)));
  fmt::print("{}\n", text_of(output));
  return ExitStatus::done;
}

}  // namespace ballast
