#include "launcher/status.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "checkpoint/claim.h"
#include "checkpoint/start.h"
#include "io/json.h"
#include "io/log.h"
#include "io/metrics.h"
#include "io/run_state.h"
#include "slurm/control.h"

namespace ballast {
namespace {

fs::path run_folder_at(const std::string& path) {
  std::error_code error;
  if (!fs::exists(launch_folder(path), error) && !fs::exists(fs::path(path) / "metrics.jsonl", error) &&
      checkpoint::list_checkpoints(path).empty())
    throw InputError("{} {}. Give the output_dir of a run.", path,
                     fs::exists(path, error) ? "holds no run" : "doesn't exist");
  return path;
}

// What is true now. The record alone may be the last word of a process that has since died.
struct Situation {
  explicit Situation(const fs::path& folder)
      : is_held(checkpoint::live_holder(folder, checkpoint::supervisor_claims_name) ||
                checkpoint::live_holder(folder, checkpoint::claims_name)),
        state(RunState::read(folder)),
        job(slurm::query_job(state.slurm_job)),
        name(name_of(state.stage)) {
    if (job && (job->is_waiting() || (state.stage == Stage::queued && job->is_running() && !is_held))) {
      name = "queued";
      is_queued = true;
    } else if (is_held) {
      if (state.stage == Stage::unknown) name = "running";
    } else if (!is_over(state.stage)) {
      read_summary(folder);
    }
  }

  void read_summary(const fs::path& folder) {
    // Where Slurm can't be asked, the record is all there is.
    if (state.stage == Stage::queued && !job && !slurm::fewest_cpus("")) return;
    name = "interrupted";
    if (std::error_code error; state.stage == Stage::queued || !fs::exists(folder / "summary.json", error)) return;
    const Json summary = read_json_object(folder / "summary.json");
    name = summary.value("status", name);
    state.error = summary.value("error", "");
    state.step = summary.value("steps", state.step);
  }

  bool is_held;
  bool is_queued = false;
  RunState state;
  std::optional<slurm::JobStatus> job;
  std::string name;
};

template <typename T>
Json or_null(bool is_known, const T& value) {
  return is_known ? Json(value) : Json();
}

Json describe(const fs::path& folder) {
  const Situation now(folder);
  const RunState& state = now.state;
  const std::vector<StepMetrics> steps = read_last_steps(folder);
  const std::optional<checkpoint::Start> newest = checkpoint::newest_in(folder);
  const int64_t step = std::max(state.step, steps.empty() ? 0 : steps.back().step);
  const int64_t total = state.total_steps == 0 && newest ? newest->manifest.position.total_steps : state.total_steps;
  std::vector<double> times(steps.size());
  std::ranges::transform(steps, times.begin(), &StepMetrics::step_seconds);
  std::ranges::sort(times);

  Json json = {{"state", now.name}, {"step", step}, {"total_steps", or_null(total > 0, total)}};
  json["loss"] = steps.empty() ? Json() : Json(steps.back().loss);
  json["seconds_left"] =
      times.empty() || total == 0
          ? Json()
          : Json(times[times.size() / 2] *
                 static_cast<double>(now.name == "completed" ? 0 : std::max<int64_t>(0, total - step)));
  json["ranks"] = state.ranks == 0 && !steps.empty() ? steps.back().world_size : state.ranks;
  json["hosts"] = state.hosts;
  json["slurm_job"] = or_null(!state.slurm_job.empty(), state.slurm_job);
  json["slurm_seconds_left"] =
      now.job && now.job->is_running() && now.job->seconds_left ? Json(*now.job->seconds_left) : Json();
  json["restarts"] = Json::array();
  for (const Restart& restart : state.restarts)
    json["restarts"].push_back(
        {{"time", restart.time}, {"step", restart.step}, {"cause", restart.cause}, {"is_failure", restart.is_failure}});
  json["checkpoint"] = newest ? Json(text_of(newest->checkpoint)) : Json();
  json["error"] = or_null(now.name == "failed", state.error);
  return json;
}

std::string as_text(const Json& json) {
  constexpr size_t most_restarts_shown = 10;
  std::string text;
  const auto add = [&](std::string_view label, const std::string& value) {
    text += fmt::format("{:<12}{}\n", label, log::printable(value));
  };
  const auto has = [&](const char* key) { return !json[key].is_null(); };
  add("state", json["state"]);
  if (has("error")) add("error", json["error"]);
  add("step", json["step"].dump() + (has("total_steps") ? " of " + json["total_steps"].dump() : ""));
  if (has("loss")) add("loss", fmt::format("{:.4f}", json["loss"].get<double>()));
  if (has("seconds_left") && json["seconds_left"] > 0)
    add("time left", format_duration(json["seconds_left"]) + " of training");
  const auto hosts = json["hosts"].get<std::vector<std::string>>();
  if (json["ranks"] > 0)
    add("ranks", fmt::format("{}{}{}", json["ranks"].dump(), hosts.empty() ? "" : " on ", fmt::join(hosts, ", ")));
  if (has("slurm_job"))
    add("Slurm job",
        json["slurm_job"].get<std::string>() +
            (has("slurm_seconds_left") ? ", " + format_duration(json["slurm_seconds_left"]) + " from its limit" : ""));
  add("checkpoint", has("checkpoint") ? json["checkpoint"].get<std::string>() : "none");
  const Json& restarts = json["restarts"];
  add("restarts", std::to_string(restarts.size()));
  for (size_t index = restarts.size() - std::min(restarts.size(), most_restarts_shown); index < restarts.size();
       ++index)
    add("", fmt::format("{} at step {}: {}", restarts[index]["time"].get<std::string>(), restarts[index]["step"].dump(),
                        restarts[index]["cause"].get<std::string>()));
  return text;
}

void cancel(const fs::path& folder, RunState state) {
  if (const Finished cancelled = slurm::cancel_job(state.slurm_job); !cancelled.is_success)
    throw Failure("Slurm wouldn't cancel job {}: {}", state.slurm_job, cancelled.text());
  state.stage = Stage::stopped;
  state.write(folder);
  log::info("Cancelled job {}, which was waiting to start", state.slurm_job);
}

}  // namespace

Json describe_run_at(const std::string& path) { return describe(run_folder_at(path)); }

ExitStatus status(const Arguments& arguments) {
  const Json json = describe_run_at(arguments.operand());
  fmt::print("{}",
             arguments.has("json") ? json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n" : as_text(json));
  return ExitStatus::done;
}

ExitStatus stop(const Arguments& arguments) {
  const fs::path folder = run_folder_at(arguments.operand());
  Situation now(folder);
  if (!now.is_held && now.name != "queued") {
    log::info("Nothing is running in {}: the run is {}", text_of(folder), now.name);
    return ExitStatus::done;
  }
  request_stop(folder);  // which a job that is just starting, or is queued out of reach, will find
  if (now.is_held && !now.is_queued) {
    log::info("Asked the run to save and stop");
    if (arguments.has("no-wait")) return ExitStatus::done;
    while (checkpoint::live_holder(folder, checkpoint::supervisor_claims_name) ||
           checkpoint::live_holder(folder, checkpoint::claims_name))
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    now = Situation(folder);
  }
  if (now.name == "queued") cancel(folder, now.state);  // it may have requeued itself at that very moment
  fmt::print("{}", as_text(describe(folder)));
  return now.name == "failed" || now.name == "interrupted" ? ExitStatus::failed : ExitStatus::done;
}

}  // namespace ballast
