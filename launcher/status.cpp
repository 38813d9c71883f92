#include "launcher/status.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "checkpoint/mirror.h"
#include "checkpoint/start.h"
#include "io/json.h"
#include "io/log.h"
#include "io/run/metrics.h"
#include "launcher/comparison.h"
#include "launcher/situation.h"
#include "launcher/sweep.h"

namespace ballast {
namespace {

constexpr double seconds_to_bear_silence = 30;
constexpr double seconds_to_leave_queue = 15;

template <typename T>
Json or_null(bool is_known, const T& value) {
  return is_known ? Json(value) : Json();
}

std::string count_of_steps(int64_t count) { return fmt::format("{} step{}", count, count == 1 ? "" : "s"); }

std::string as_text(const Json& json) {
  constexpr size_t most_restarts_shown = 10;
  std::string text;
  const auto add = [&](std::string_view label, const std::string& value) {
    text += fmt::format("{:<12}{}\n", label, log::printable(value));
  };
  const auto has = [&](const char* key) { return !json[key].is_null(); };
  add("state", json["state"]);
  if (has("error")) add("error", json["error"]);
  if (has("note")) add("note", json["note"]);
  add("step", json["step"].dump() + (has("total_steps") ? " of " + json["total_steps"].dump() : ""));
  if (has("loss")) add("loss", fmt::format("{:.4f}", json["loss"].get<double>()));
  if (has("eval_loss"))
    add("evaluation", fmt::format("{:.4f}; the best was {:.4f}, at step {}", json["eval_loss"].get<double>(),
                                  json["best_eval_loss"].get<double>(), json["best_eval_step"].dump()));
  if (has("seconds_left") && json["seconds_left"] > 0)
    add("time left", format_duration(json["seconds_left"]) + " of training");
  const auto hosts = json["hosts"].get<std::vector<std::string>>();
  if (json["ranks"] > 0)
    add("ranks", fmt::format("{}{}{}", json["ranks"].dump(), hosts.empty() ? "" : " on ", fmt::join(hosts, ", ")));
  if (has("slurm_job"))
    add("Slurm job",
        json["slurm_job"].get<std::string>() +
            (has("slurm_seconds_left") ? ", " + format_duration(json["slurm_seconds_left"]) + " from its limit" : ""));
  for (const Json& job : json["slurm_jobs"]) {
    if (json["slurm_jobs"].size() == 1) break;
    const auto nodes = job["hosts"].get<std::vector<std::string>>();
    add("", fmt::format("job {} is {}{}{}", job["id"].get<std::string>(), job["state"].get<std::string>(),
                        nodes.empty() ? "" : " on ", fmt::join(nodes, ", ")));
  }
  add("checkpoint", has("checkpoint") ? json["checkpoint"].get<std::string>() : "none");
  if (json["steps_at_risk"] > 0) add("at risk", count_of_steps(json["steps_at_risk"]));
  const Json& restarts = json["restarts"];
  add("restarts", std::to_string(restarts.size()));
  for (size_t index = restarts.size() - std::min(restarts.size(), most_restarts_shown); index < restarts.size();
       ++index) {
    const Json& restart = restarts[index];
    const Json& repeated = restart["steps_repeated"];
    add("", fmt::format("{} at step {}: {}{}", restart["time"].get<std::string>(), restart["step"].dump(),
                        restart["cause"].get<std::string>(),
                        repeated.is_null() ? "" : fmt::format(" ({} repeated)", count_of_steps(repeated))));
  }
  return text;
}

void cancel_or_fail(const slurm::JobId& job) {
  if (const Finished cancelled = slurm::cancel_job(job); !cancelled.is_success)
    throw Failure("Slurm wouldn't cancel job {}: {}", job.number, cancelled.text());
}

void cancel(const fs::path& folder, const Situation& now) {
  RunState state = now.state;
  if (now.is_in_queue || now.others.empty()) cancel_or_fail(job_of(state));
  state.stage = std::max(state.stage, Stage::stopped);
  state.write(folder);
  log::info("Cancelled job {}, which {}", state.slurm_job,
            now.name == "queued" ? "was waiting to start" : "no longer ran anything that could be asked to stop");
}

Situation wait_for_stop(const fs::path& folder) {
  for (Stopwatch silence;; std::this_thread::sleep_for(std::chrono::seconds(2))) {
    for (; is_held(folder); silence = {}) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    Situation now(folder);
    if (!now.is_held && (!now.is_silent || silence.seconds() > seconds_to_bear_silence)) return now;
  }
}

// A job that `submit` made ends with its run. Slurm takes a moment to clear it away.
void wait_for_empty_queue(const RunState& state) {
  for (const Stopwatch waited; !state.sbatch_arguments.empty() && waited.seconds() < seconds_to_leave_queue;) {
    const auto jobs =
        slurm::query_jobs(Words{state.slurm_job} + ids_in(state.roster), state.slurm_cluster, state.slurm_user);
    if (!jobs || std::ranges::none_of(*jobs, [](const auto& job) { return job.second.is_listed(); })) return;
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
}

// `was_asked` is for a run that may have ended since, and whose end is still to be reported.
ExitStatus stop_run(const fs::path& folder, bool waits, bool was_asked = false) {
  Situation now(folder);
  if (!now.is_active() && !was_asked) {
    log::info("Nothing is running in {}: the run is {}", text_of(folder), now.name);
    return ExitStatus::done;
  }
  request_stop(folder);  // which a job that is just starting, or is queued out of reach, will find
  if ((now.is_held || now.is_silent) && (waits || now.name != "queued")) {
    log::info("Asked the run to save and stop");
    if (!waits) return ExitStatus::done;
    now = wait_for_stop(folder);
  }
  for (const auto& [id, job] : now.others)
    if (job.is_waiting() || job.is_running()) cancel_or_fail({id, now.state.slurm_cluster});
  // It may have requeued itself at that very moment.
  if (now.may_cancel || now.name == "queued") {
    cancel(folder, now);
  } else if (now.is_in_queue) {
    throw Failure("The run doesn't answer. Its job is a script of your own, so end that with `scancel {}`.",
                  now.state.slurm_job);
  }
  if (waits) wait_for_empty_queue(now.state);
  const Json end = describe_run(folder);
  fmt::print("{}", as_text(end));
  return end["state"] == "failed" || end["state"] == "interrupted" ? ExitStatus::failed : ExitStatus::done;
}

// All the runs are asked first, so that none starts on the nodes that another leaves. One that fails to stop doesn't
// keep the others running.
ExitStatus stop_sweep(const std::vector<fs::path>& runs, bool waits) {
  std::vector<fs::path> active;
  std::ranges::copy_if(runs, std::back_inserter(active), [](const fs::path& it) { return Situation(it).is_active(); });
  if (active.empty()) log::info("No run of the sweep is queued or running");
  std::ranges::for_each(active, request_stop);
  ExitStatus status = ExitStatus::done;
  for (const fs::path& run : active) {
    log::info("Stopping {}", text_of(run));
    try {
      if (stop_run(run, waits, true) != ExitStatus::done) status = ExitStatus::failed;
    } catch (const Failure& failure) {
      log::warning("{}", failure.what());
      status = ExitStatus::failed;
    }
  }
  return status;
}

}  // namespace

Json describe_run(const fs::path& folder) {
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
  const std::optional<EvaluationLosses> losses = read_evaluation_losses(folder);
  json["eval_loss"] = losses ? Json(losses->last) : Json();
  json["best_eval_loss"] = losses ? Json(losses->best) : Json();
  json["best_eval_step"] = losses ? Json(losses->best_step) : Json();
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
  json["slurm_jobs"] = Json::array();
  std::vector<slurm::JobPart> parts = now.job.value_or(slurm::JobStatus()).parts;
  for (const auto& [id, job] : now.others) parts.insert(parts.end(), job.parts.begin(), job.parts.end());
  for (const slurm::JobPart& part : parts)
    json["slurm_jobs"].push_back({{"id", part.id}, {"state", part.state}, {"hosts", part.nodes}});
  json["restarts"] = Json::array();
  for (const Restart& restart : state.restarts)
    json["restarts"].push_back({{"time", restart.time},
                                {"step", restart.step},
                                {"cause", restart.cause},
                                {"is_failure", restart.is_failure},
                                {"steps_repeated", or_null(restart.steps_repeated >= 0, restart.steps_repeated)}});
  int64_t kept_step = newest ? newest->manifest.position.step : 0;
  if (const auto mirror = checkpoint::MirrorRecord::read(folder); mirror && now.is_held)
    kept_step = std::max(kept_step, mirror->step);
  json["steps_at_risk"] = now.name == "completed" ? 0 : std::max<int64_t>(0, step - kept_step);
  json["checkpoint"] = newest ? Json(text_of(newest->checkpoint)) : Json();
  json["error"] = or_null(now.name == "failed", state.error);
  json["note"] = or_null(!now.note.empty(), now.note);
  return json;
}

ExitStatus status(const Arguments& arguments) {
  const std::vector<fs::path> runs = runs_at(arguments.operands());
  const bool compares = runs.size() > 1 || is_sweep(arguments.operand());
  const Json json = compares ? compare_runs(runs) : describe_run(runs[0]);
  if (arguments.has("json")) {
    fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
  } else {
    fmt::print("{}", compares ? aligned(table_of(json)) : as_text(json));
  }
  return ExitStatus::done;
}

ExitStatus stop(const Arguments& arguments) {
  const std::vector<fs::path> runs = runs_at(arguments.operands());
  const bool waits = !arguments.has("no-wait");
  return is_sweep(arguments.operand()) ? stop_sweep(runs, waits) : stop_run(runs[0], waits);
}

}  // namespace ballast
