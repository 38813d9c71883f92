#include "launcher/supervisor/monitor.h"

#include <algorithm>
#include <csignal>
#include <limits>
#include <tuple>
#include <utility>

#include "io/process.h"

namespace ballast {
namespace {

using Kind = Verdict::Kind;

constexpr double seconds_to_settle = 0.3;  // one death brings others, and the first needn't be reported first
constexpr double seconds_to_leave = 10;    // from the first rank's end to the last's
constexpr double seconds_to_trust_signal = 3;
constexpr double seconds_to_start = 300;
constexpr double seconds_for_storage = 1800;
constexpr double shortest_automatic_stall = 120;
constexpr size_t lines_kept = 12;

void keep(std::deque<std::string>& lines, const std::string& line) {
  if (line.find_first_not_of("- \t") == std::string::npos) return;
  lines.push_back(line.substr(0, 300));
  if (lines.size() > lines_kept) lines.pop_front();
}

std::string indented(const std::deque<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += "\n  " + line;
  return text;
}

bool is_orderly(const reports::Exit& exit) {
  return exit.signal == 0 && (exit.code == 0 || exit.code == static_cast<int>(ExitStatus::stopped));
}

// Where Slurm kills a whole step for its memory, no shepherd lives to tell.
bool tells_of_memory(const std::string& line) {
  return line.find("oom-kill") != std::string::npos || line.find("oom_kill") != std::string::npos ||
         line.find("Out Of Memory") != std::string::npos || line.find("exceeded memory limit") != std::string::npos;
}

constexpr std::string_view memory_remedy =
    "\n  Give the job more host memory, or end what else uses it. `ballast plan` shows what the job needs.";

}  // namespace

Monitor::Monitor(const std::vector<std::string>& hosts_of_ranks, const LaunchConfig& config)
    : stall_seconds_(config.stall_seconds), silence_seconds_(config.silence_seconds) {
  for (const std::string& host : hosts_of_ranks) ranks_.push_back({host});
}

void Monitor::pass(double seconds) {
  now_ += seconds;
  if (ranks_.front().beat.phase == Phase::evaluating) step_at_ += seconds;  // which is no part of a step
}

void Monitor::hear_beat(Rank& rank, const reports::Beat& beat) {
  const auto progress = [](const reports::Beat& it) {
    return std::tie(it.phase, it.step, it.collectives, it.node_collectives, it.work);
  };
  if (progress(beat) != progress(rank.beat)) progress_at_ = now_;
  if (!has_trained()) {
    step_at_ = now_;
  } else if (beat.step > step_) {
    slowest_step_ = std::max(slowest_step_, now_ - std::exchange(step_at_, now_));
  }
  rank.beat = beat;
  rank.beat_at = now_;
  furthest_phase_ = std::max(furthest_phase_, beat.phase);
  step_ = std::max(step_, beat.step);
  total_steps_ = std::max(total_steps_, beat.total_steps);
  slowest_save_ = std::max(slowest_save_, beat.save_seconds);
  if (signal_ == 0) signal_ = beat.signal;
  if (signal_ != 0 && !signal_at_) signal_at_ = now_;
  if (beat.phase == Phase::finishing && !finishing_at_) finishing_at_ = now_;
}

bool Monitor::has_unheeded_signal() const {
  return signal_at_ && now_ - *signal_at_ > seconds_to_trust_signal && !trouble_at_ &&
         (!has_trained() || finishing_at_);
}

void Monitor::hear(const reports::Received& received) {
  const reports::Report& report = received.report;
  const auto* output = std::get_if<reports::Output>(&report);
  if (received.rank < 0 || received.rank >= std::ssize(ranks_)) {
    if (output == nullptr) return;
    keep(launcher_output_, output->line);
    // In a heterogeneous job, srun then waits for ever.
    if (output->line.starts_with("srun: error: task") && output->line.find("launch failed") != std::string::npos)
      hear_of_end("srun failed to start a task");
    return;
  }
  Rank& rank = ranks_[received.rank];
  rank.heard_at = now_;
  if (output != nullptr) keep(rank.output, output->line);
  if (const auto* beat = std::get_if<reports::Beat>(&report)) hear_beat(rank, *beat);
  if (const auto* alive = std::get_if<reports::Alive>(&report))
    rank.suspended_at = alive->is_rank_suspended ? std::optional(rank.suspended_at.value_or(now_)) : std::nullopt;

  const auto* result = std::get_if<reports::Result>(&report);
  const auto* exit = std::get_if<reports::Exit>(&report);
  if (result == nullptr && exit == nullptr) return;
  if (!rank.result && !rank.exit) rank.ended_at = now_;
  if (result != nullptr) {
    rank.result = *result;
    step_ = std::max(step_, result->step);
  } else {
    rank.exit = *exit;
  }
  first_end_at_ = first_end_at_.value_or(now_);
  if (result != nullptr ? !result->is_shared : !is_orderly(*exit)) trouble_at_ = trouble_at_.value_or(now_);
}

void Monitor::hear_of_end(std::string how) { launcher_end_ = std::move(how); }

bool Monitor::have_all_exited() const {
  return std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.exit.has_value(); });
}

std::string Monitor::name_of(const Rank& rank) const {
  return fmt::format("rank {} on {}", &rank - ranks_.data(), rank.host);
}

Verdict Monitor::blame(const Rank& rank, Kind kind, std::string_view what) const {
  return {kind, ExitStatus::failed,
          fmt::format("{} {} while {}", name_of(rank), what, ballast::name_of(rank.beat.phase)), rank.host,
          indented(rank.output)};
}

std::optional<Verdict> Monitor::find_silence() const {
  const double suspension_limit = std::min(silence_seconds_, stall_seconds_.value_or(silence_seconds_));
  for (const Rank& rank : ranks_) {
    if (rank.exit) continue;
    if (rank.heard_at && now_ - *rank.heard_at > silence_seconds_)
      return blame(rank, Kind::interference,
                   fmt::format("stalled, with no heartbeat for {},", format_duration(silence_seconds_)));
    if (rank.suspended_at && now_ - *rank.suspended_at > suspension_limit)
      return blame(rank, Kind::interference, "stalled, suspended by a signal,");
  }
  return {};
}

Verdict Monitor::explain_end() const {
  // The likeliest to be a cause, and not an effect, comes first.
  const auto weight = [](const Rank& rank) {
    if (rank.exit && rank.exit->was_out_of_memory) return 0;
    if (rank.result) return 1;
    if (!rank.exit) return 6;
    if (rank.exit->signal != 0) return rank.exit->signal == SIGKILL ? 2 : 3;
    return is_orderly(*rank.exit) ? 5 : 4;
  };
  // A rank that MPI ends for a lost peer has an exit status, and one that a launcher then kills has died later.
  const Rank& rank = *std::ranges::min_element(ranks_, {}, [&](const Rank& it) {
    const int own = weight(it);
    return std::tuple(own == 3 ? 2 : own, it.ended_at, -own);
  });
  if (weight(rank) == 0) {
    Verdict verdict = blame(rank, Kind::out_of_memory, "was killed for lack of memory");
    verdict.last_words = memory_remedy;
    return verdict;
  }
  if (rank.result)
    return {rank.result->is_alone ? Kind::apart : Kind::rank_error, rank.result->status,
            fmt::format("{}: {}", name_of(rank), rank.result->error), rank.host};
  if (std::ranges::any_of(launcher_output_, tells_of_memory))
    return {Kind::out_of_memory, ExitStatus::failed, "Slurm killed a rank for lack of memory", "",
            indented(launcher_output_) + std::string(memory_remedy)};
  if (!rank.exit)
    return {Kind::crash, ExitStatus::failed, launcher_end_ + " before the ranks had finished", "",
            indented(launcher_output_)};
  return blame(rank, rank.exit->signal == SIGKILL ? Kind::interference : Kind::crash,
               Ending{rank.exit->code, rank.exit->signal}.text());
}

// How far a rank has got. Only the ranks of one node can be compared by the collectives within it.
std::pair<int64_t, int64_t> Monitor::place_of(const Rank& rank) const {
  if (!rank.heard_at) return {-1, 0};
  int64_t most = 0;
  for (const Rank& other : ranks_)
    if (other.host == rank.host) most = std::max(most, other.beat.node_collectives);
  return {rank.beat.collectives, rank.beat.node_collectives - most};
}

double Monitor::stall_limit(Phase phase) const {
  const double asked = stall_seconds_.value_or(0);
  if (phase == Phase::preparing) return std::numeric_limits<double>::infinity();
  if (phase <= Phase::checking) return std::max(asked, seconds_to_start);
  if (phase != Phase::training && phase != Phase::evaluating) return std::max(asked, seconds_for_storage);
  if (stall_seconds_) return asked;
  // A GPU's host may issue a whole step, and then only wait.
  if (slowest_step_ == 0) return std::max(seconds_for_storage, 5 * ranks_.front().beat.planned_step_seconds);
  return std::max(shortest_automatic_stall, 5 * slowest_step_);
}

std::optional<Verdict> Monitor::find_stall() const {
  // The heartbeat's thread waits for no disk, so no phase excuses its silence.
  const double frozen_limit = std::max(silence_seconds_, stall_seconds_.value_or(seconds_to_start));
  double limit = 0;
  for (const Rank& rank : ranks_) {
    if (rank.beat.phase != Phase::starting && !rank.exit && now_ - rank.beat_at > frozen_limit)
      return blame(rank, Kind::stall, fmt::format("stalled, with no heartbeat for {},", format_duration(frozen_limit)));
    limit = std::max(limit, stall_limit(rank.beat.phase));
  }
  if (now_ - progress_at_ <= limit) return {};
  const auto place = [&](const Rank& rank) { return place_of(rank); };
  const auto [last, first] = std::ranges::minmax_element(ranks_, {}, place);
  const std::string what = fmt::format("stalled, with no progress for {},", format_duration(limit));
  if (ranks_.size() > 1 && place(*last) == place(*first))
    return Verdict{
        Kind::stall, ExitStatus::failed,
        fmt::format("all ranks {} while {}, none behind the others", what, ballast::name_of(last->beat.phase)), "",
        indented(launcher_output_)};
  Verdict verdict = blame(*last, Kind::stall, what);
  verdict.last_words +=
      fmt::format("\n  It is {} collectives behind another. If it was only slow, raise elastic.stall_seconds.",
                  std::max(place(*first).first - place(*last).first, -place(*last).second));
  return verdict;
}

std::optional<Verdict> Monitor::verdict() const {
  const bool is_over = !launcher_end_.empty() || (first_end_at_ && now_ - *first_end_at_ > seconds_to_leave);
  if (const std::optional<reports::Result>& result = ranks_.front().result; result && result->is_shared) {
    if (!is_over && !have_all_exited()) return {};
    return Verdict{Kind::finished, result->status, result->error};
  }
  // After an error that all share, the others may exit before the first rank's word has come.
  const bool awaits_word = std::ranges::all_of(ranks_, [](const Rank& rank) {
    return !rank.result &&
           (!rank.exit || (rank.exit->signal == 0 && rank.exit->code <= static_cast<int>(ExitStatus::does_not_fit)));
  });
  if (is_over || (trouble_at_ && now_ - *trouble_at_ > (awaits_word ? 2 : seconds_to_settle))) {
    const std::optional<Verdict> silence = find_silence();
    return silence ? silence : explain_end();
  }
  const std::optional<Verdict> silence = find_silence();
  return silence ? silence : find_stall();
}

}  // namespace ballast
