#include "trainer/profile/profiler.h"

#include <nlohmann/json.hpp>

#include "io/json.h"
#include "io/log.h"

namespace ballast::profile {
namespace {

constexpr size_t most_steps = 6;  // the first warms the caches, and counts only if it is alone
// These keep a trace small enough for a browser.
constexpr int traced_ranks = 8;
constexpr size_t traced_spans = 50'000;

constexpr std::array<std::string_view, stream_count> stream_names{"compute", "upload", "download", "activations",
                                                                  "network", "host",   "updates"};

const char* phase_of(const Operation& operation) {
  switch (operation.work) {
    case Work::matmul:
      return "matmul";
    case Work::attention:
      return "attention";
    case Work::optimizer:
      return "optimizer";
    case Work::gather:
      return "waiting_for_gathers";
    case Work::reduction:
      return "waiting_for_reductions";
    default:
      return operation.is_wait ? "waiting_for_copies" : "element_wise";
  }
}

const char* counter_of(Work work) {
  if (work == Work::gather) return "gathered_bytes";
  if (work == Work::reduction) return "reduced_bytes";
  return work == Work::copy ? "copied_bytes" : "operand_bytes";
}

Json zeros(std::initializer_list<const char*> names) {
  Json all;
  for (const char* name : names) all[name] = 0;
  return all;
}

// One rank's means for a step.
Json summary_of(std::span<const RecordedStep> steps) {
  Json phases = zeros({"matmul", "attention", "element_wise", "optimizer", "waiting_for_gathers", "waiting_for_copies",
                       "waiting_for_reductions", "other"});
  Json counts =
      zeros({"operator_calls", "matmul_flops", "operand_bytes", "copied_bytes", "gathered_bytes", "reduced_bytes"});
  const auto add = [](Json& total, double amount) { total = total.get<double>() + amount; };
  double seconds = 0;
  for (const RecordedStep& step : steps) {
    seconds += step.seconds;
    add(phases["other"], step.seconds);
    for (const auto& [operation, stream, start, end] : step.spans) {
      if (stream == Stream::compute) {
        add(phases[phase_of(operation)], end - start);
        add(phases["other"], start - end);
      }
      if (operation.is_wait) continue;
      add(counts["operator_calls"], 1);
      add(counts["matmul_flops"],
          static_cast<double>(2 * operation.shape[0] * operation.shape[1] * operation.shape[2]));
      add(counts[counter_of(operation.work)], static_cast<double>(operation.bytes));
    }
  }
  const auto count = static_cast<double>(steps.size());
  for (Json* totals : {&phases, &counts})
    for (Json& total : *totals) total = total.get<double>() / count;
  return {{"step_seconds", seconds / count}, {"phases", phases}, {"counts", counts}};
}

// In Chrome's trace event format: a process for each rank, and a thread for each stream. Each event follows a comma.
std::string trace_of(std::span<const RecordedStep> steps, int rank) {
  std::string text;
  const auto name = [&](std::string_view kind, size_t thread, std::string_view its_name) {
    text += fmt::format(R"(,{{"ph":"M","name":"{}_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})", kind, rank,
                        thread, its_name);
  };
  const auto add = [&](std::string_view its_name, size_t thread, double start, double end, std::string_view details) {
    text += fmt::format(R"(,{{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{{}}}}})",
                        its_name, rank, thread, start * 1e6, (end - start) * 1e6, details);
  };
  name("process", 0, fmt::format("rank {}", rank));
  for (size_t stream = 0; stream < stream_count; ++stream) name("thread", stream, stream_names[stream]);
  name("thread", stream_count, "steps");
  size_t left = traced_spans;
  for (const RecordedStep& step : steps) {
    add(fmt::format("step {}", step.step), stream_count, step.began, step.began + step.seconds, "");
    const auto spans = std::span(step.spans).first(std::min(left, step.spans.size()));
    left -= spans.size();
    for (const auto& [operation, stream, start, end] : spans) {
      const auto [rows, columns, depth] = operation.shape;
      std::string details = fmt::format(R"("bytes":{})", operation.bytes);
      if (operation.name == "matmul") details += fmt::format(R"(,"shape":[{},{},{}])", rows, columns, depth);
      add(operation.is_wait ? phase_of(operation) : operation.name, static_cast<size_t>(stream), step.began + start,
          step.began + end, details);
    }
  }
  return text;
}

std::string table_of(const Json& profile) {
  const Json& first = profile["ranks"][0];
  const double seconds = first["step_seconds"];
  std::string text =
      fmt::format("Profile of steps {} to {}: {:.3f} s a step, {:.4g} model GFLOP/s\n{:<26}{:>16}{:>16}",
                  profile["first_step"].get<int64_t>(), profile["last_step"].get<int64_t>(), seconds,
                  profile["model_flops_per_second"].get<double>() / 1e9, "", "on rank 0", "most on a rank");
  for (const auto& [name, own] : first["phases"].items()) {
    double most = 0;
    for (const Json& rank : profile["ranks"]) most = std::max(most, rank["phases"][name].get<double>());
    std::string label = name;
    std::ranges::replace(label, '_', ' ');
    text += fmt::format("\n  {:<24}{:>8.3f} s {:>4.0f}%{:>14.3f} s", label, own.get<double>(),
                        100 * own.get<double>() / seconds, most);
  }
  return text;
}

}  // namespace

void Profiler::begin_step(int64_t step) {
  if (is_finished_) return;
  world_.largest(0);  // so that the ranks' times line up
  device_->recorder().start();
  const auto now = std::chrono::steady_clock::now();
  if (steps_.empty()) first_began_ = now;
  steps_.push_back({step, std::chrono::duration<double>(now - first_began_).count()});
}

void Profiler::end_step(double model_flops) {
  if (is_finished_) return;
  RecordedStep& step = steps_.back();
  step.spans = device_->recorder().finish();
  step.seconds = device_->recorder().seconds();
  step.model_flops = model_flops;
  if (steps_.size() == most_steps) finish();
}

void Profiler::finish() {
  if (std::exchange(is_finished_, true) || steps_.empty()) return;
  const std::vector<RecordedStep> recorded = std::move(steps_);
  const auto steps = std::span(recorded).subspan(recorded.size() > 1 ? 1 : 0);
  const std::vector<std::string> summaries = world_.gather_to_first(summary_of(steps).dump());
  const std::vector<std::string> traces =
      world_.gather_to_first(world_.rank() < traced_ranks ? trace_of(steps, world_.rank()) : "");
  if (!world_.is_first()) return;

  double flops = 0;
  double seconds = 0;
  for (const RecordedStep& step : steps) {
    flops += step.model_flops;
    seconds += step.seconds;
  }
  Json profile = {{"first_step", steps.front().step},
                  {"last_step", steps.back().step},
                  {"model_flops", flops / static_cast<double>(steps.size())},
                  {"model_flops_per_second", flops / seconds}};
  for (const std::string& summary : summaries) profile["ranks"].push_back(Json::parse(summary));
  log::info("{}", table_of(profile));
  std::string events;
  for (const std::string& trace : traces) events += trace;
  try {
    write_atomically(folder_ / "profile.json", profile.dump(2) + "\n");
    write_atomically(folder_ / "trace.json", R"({"traceEvents":[)" + events.substr(1) + "]}\n");
    log::info("The figures are in {}, and a Chrome trace is beside them", text_of(folder_ / "profile.json"));
  } catch (const Failure& failure) {
    log::warning("{}", failure.what());  // which is no reason to stop training
  }
}

}  // namespace ballast::profile
