#include "io/run/metrics.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>

#include "io/error.h"
#include "io/json.h"
#include "io/log.h"

namespace ballast {
namespace {

File reopen(const fs::path& run_folder, int64_t resumed_step, bool owes_evaluation) {
  std::string kept;
  for_metrics(run_folder, [&](const Json& line) {
    if (owes_evaluation && line["step"] == resumed_step && line.contains("eval_loss")) return;
    if (resumed_step > 0 && line["step"] <= resumed_step) kept += line.dump() + "\n";
  });
  write_atomically(run_folder / "metrics.jsonl", kept);
  return File::append(run_folder / "metrics.jsonl");
}

void add_rewards(Json& line, const std::string& prefix, const RewardMetrics& rewards) {
  if (rewards.accuracy) line[prefix + "reward_accuracy"] = *rewards.accuracy;
  if (rewards.chosen && rewards.rejected) line[prefix + "reward_margin"] = *rewards.chosen - *rewards.rejected;
  if (rewards.chosen) line[prefix + "chosen_reward"] = *rewards.chosen;
  if (rewards.rejected) line[prefix + "rejected_reward"] = *rewards.rejected;
}

}  // namespace

void for_metrics(const fs::path& run_folder, const std::function<void(const Json&)>& take) {
  std::ifstream lines(run_folder / "metrics.jsonl");
  for (std::string text; std::getline(lines, text);) {
    const Json line = Json::parse(text, nullptr, false);  // a kill may have cut the last one short
    if (line.contains("step") && line["step"].is_number_integer()) take(line);
  }
}

MetricsFile::MetricsFile(const fs::path& run_folder, int64_t resumed_step, bool for_tensorboard, bool owes_evaluation)
    : file_(reopen(run_folder, resumed_step, owes_evaluation)), written_bytes_(file_.size()) {
  if (!for_tensorboard) return;
  events_.emplace(run_folder / "tensorboard");
  for_metrics(run_folder, [&](const Json& line) { events_->add(line); });
}

void MetricsFile::flush() {
  // A write that failed may have left half of a line.
  if (failing_) file_.truncate(written_bytes_);
  failing_ = true;
  file_.write(unwritten_);
  failing_ = false;
  written_bytes_ += std::ssize(std::exchange(unwritten_, {}));
}

void MetricsFile::add(Json line) {
  line["time"] = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  const std::scoped_lock lock(mutex_);
  if (events_) events_->add(line);
  unwritten_ += line.dump() + "\n";
  const bool was_failing = failing_;
  try {
    flush();
  } catch (const Failure& failure) {
    if (!was_failing) log::warning("{} Its lines are kept until they can be written.", failure.what());
  }
}

void MetricsFile::sync() {
  {
    const std::scoped_lock lock(mutex_);
    flush();
  }
  file_.sync();
}

void MetricsFile::add_step(const StepMetrics& metrics) {
  Json line = {{"step", metrics.step},
               {"epoch", metrics.epoch},
               {"loss", metrics.loss},
               {"token_accuracy", metrics.token_accuracy},
               {"grad_norm", metrics.grad_norm},
               {"learning_rate", metrics.learning_rate},
               {"tokens", metrics.tokens},
               {"step_seconds", metrics.step_seconds},
               {"tokens_per_second", static_cast<double>(metrics.tokens) / metrics.step_seconds},
               {"model_flops_per_second", metrics.model_flops / metrics.step_seconds},
               {"world_size", metrics.world_size}};
  if (metrics.loss_scale) line["loss_scale"] = *metrics.loss_scale;
  if (metrics.router_loss) line["router_loss"] = *metrics.router_loss;
  if (metrics.busiest_expert_share) line["busiest_expert_share"] = *metrics.busiest_expert_share;
  add_rewards(line, "", metrics.rewards);
  if (metrics.save_wait_seconds > 0) line["save_wait_seconds"] = metrics.save_wait_seconds;
  add(std::move(line));
}

void MetricsFile::add_evaluation(int64_t step, double loss, const RewardMetrics& rewards,
                                 const NamedLosses& set_losses) {
  Json line{{"step", step}, {"eval_loss", loss}};
  if (!rewards.accuracy) line["eval_perplexity"] = std::exp(loss);
  add_rewards(line, "eval_", rewards);
  for (const auto& [name, own] : set_losses) line["eval_" + name + "_loss"] = own;
  add(std::move(line));
}

std::vector<StepMetrics> read_last_steps(const fs::path& run_folder) {
  constexpr std::streamoff tail_bytes = 16384;
  std::ifstream lines(run_folder / "metrics.jsonl", std::ios::ate);
  lines.seekg(std::max<std::streamoff>(0, static_cast<std::streamoff>(lines.tellg()) - tail_bytes));
  std::vector<StepMetrics> steps;
  for (std::string line; std::getline(lines, line);) {
    const Json record = Json::parse(line, nullptr, false);  // the first and the last may be cut
    const auto is_number = [&](const char* key) { return record.contains(key) && record[key].is_number(); };
    if (std::ranges::all_of(std::array{"step", "loss", "step_seconds", "world_size"}, is_number))
      steps.push_back({.step = record["step"],
                       .loss = record["loss"],
                       .step_seconds = record["step_seconds"],
                       .world_size = record["world_size"]});
  }
  return steps;
}

std::optional<EvaluationLosses> read_evaluation_losses(const fs::path& run_folder) {
  std::optional<EvaluationLosses> found;
  std::ifstream lines(run_folder / "metrics.jsonl");
  for (std::string text; std::getline(lines, text);) {
    if (text.find("eval_loss") == std::string::npos) continue;  // a long run has far more lines of steps
    const Json line = Json::parse(text, nullptr, false);
    if (!line.is_object() || !line.value("eval_loss", Json()).is_number() || !line.value("step", Json()).is_number())
      continue;
    const double loss = line["eval_loss"];
    if (!found || loss < found->best) found = {loss, loss, line["step"]};
    found->last = loss;
  }
  return found;
}

void write_summary(const fs::path& run_folder, const RunSummary& summary) {
  Json ranks = Json::array();
  for (const RankSummary& rank : summary.ranks) {
    ranks.push_back({{"planned_device_bytes", rank.planned_device_bytes},
                     {"peak_device_bytes", rank.peak_device_bytes},
                     {"planned_host_bytes", rank.planned_host_bytes},
                     {"peak_host_bytes", rank.peak_host_bytes}});
    if (rank.touched_device_bytes >= 0) ranks.back()["touched_device_bytes"] = rank.touched_device_bytes;
  }
  Json json = {{"status", summary.status}, {"steps", summary.steps}, {"ranks", std::move(ranks)}};
  const std::optional<EvaluationLosses> losses = read_evaluation_losses(run_folder);
  json["eval_loss"] = losses ? Json(losses->last) : Json();
  json["best_eval_loss"] = losses ? Json(losses->best) : Json();
  if (!summary.error.empty()) json["error"] = summary.error;
  write_atomically(run_folder / "summary.json", json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

void remove_summary(const fs::path& run_folder) { fs::remove(run_folder / "summary.json"); }

}  // namespace ballast
