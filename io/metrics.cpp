#include "io/metrics.h"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "io/json.h"

namespace ballast {
namespace {

File reopen(const fs::path& path, int64_t resumed_step) {
  std::string kept;
  std::ifstream lines(path);
  for (std::string line; resumed_step > 0 && std::getline(lines, line);) {
    const Json record = Json::parse(line, nullptr, false);  // a kill may have cut the last line short
    if (record.contains("step") && record["step"] <= resumed_step) kept += line + "\n";
  }
  write_atomically(path, kept);
  return File::append(path);
}

}  // namespace

MetricsFile::MetricsFile(const fs::path& run_folder, int64_t resumed_step)
    : file_(reopen(run_folder / "metrics.jsonl", resumed_step)) {}

void MetricsFile::add_step(const StepMetrics& metrics) const {
  Json line = {{"step", metrics.step},
               {"epoch", metrics.epoch},
               {"loss", metrics.loss},
               {"token_accuracy", metrics.token_accuracy},
               {"grad_norm", metrics.grad_norm},
               {"learning_rate", metrics.learning_rate},
               {"tokens", metrics.tokens},
               {"step_seconds", metrics.step_seconds},
               {"tokens_per_second", static_cast<double>(metrics.tokens) / metrics.step_seconds},
               {"world_size", metrics.world_size}};
  if (metrics.loss_scale) line["loss_scale"] = *metrics.loss_scale;
  file_.write(line.dump() + "\n");
}

void MetricsFile::add_evaluation(int64_t step, double loss) const {
  file_.write(Json{{"step", step}, {"eval_loss", loss}, {"eval_perplexity", std::exp(loss)}}.dump() + "\n");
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
  if (!summary.error.empty()) json["error"] = summary.error;
  write_atomically(run_folder / "summary.json", json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

void remove_summary(const fs::path& run_folder) { fs::remove(run_folder / "summary.json"); }

}  // namespace ballast
