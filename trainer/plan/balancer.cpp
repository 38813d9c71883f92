#include "trainer/plan/balancer.h"

#include <algorithm>
#include <numeric>
#include <queue>

namespace ballast {
namespace {

constexpr size_t sustained_steps = 3;
constexpr double worthwhile_gain = 1.1;
constexpr double cost_of_twice_the_waves = 0.03;  // each wave gathers and reduces again
constexpr double idle_recovery = 1.01;            // a rank that was given nothing is tried again in the end

double real(int64_t count) { return static_cast<double>(count); }

// The rows of one wave, in the order that lets the slowest rank finish soonest.
std::vector<size_t> dealing_order(std::span<const double> speeds, std::span<const int64_t> capacities, int64_t rows) {
  std::priority_queue<std::pair<double, size_t>, std::vector<std::pair<double, size_t>>, std::greater<>> finishes;
  std::vector<int64_t> counts(speeds.size());
  const auto offer = [&](size_t rank) {
    if (speeds[rank] > 0 && counts[rank] < capacities[rank])
      finishes.emplace(real(counts[rank] + 1) / speeds[rank], rank);
  };
  for (size_t rank = 0; rank < speeds.size(); ++rank) offer(rank);
  std::vector<size_t> order;
  while (!finishes.empty() && std::ssize(order) < rows) {
    order.push_back(finishes.top().second);
    finishes.pop();
    ++counts[order.back()];
    offer(order.back());
  }
  return order;
}

}  // namespace

Balancer::Balancer(RowSplit planned, std::vector<int64_t> capacities, int64_t batch_rows)
    : split_(std::move(planned)),
      capacities_(std::move(capacities)),
      batch_rows_(batch_rows),
      planned_waves_(split_.waves) {}

Balancer Balancer::of(const Job& job, const Plan& plan) {
  std::vector<int64_t> capacities;
  for (int rank = 0; rank < job.hardware.rank_count(); rank += static_cast<int>(plan.settings.row_ranks)) {
    const Workload workload = plan.division->workload(plan.settings, rank);
    capacities.push_back(workload.wave_size * workload.micro_batch_rows);
  }
  return {{shares_of_groups(plan.division->batch_shares, plan.settings.row_ranks),
           plan.division->workload(plan.settings, 0).waves},
          std::move(capacities),
          job.global_batch_size()};
}

// Ranks keep step within a wave, so each wave takes as long as its slowest rank.
double Balancer::seconds_of(const RowSplit& split, std::span<const double> speeds) const {
  const std::vector<int64_t> rows = divide_rows(batch_rows_, split.shares);
  double total = 0;
  for (int64_t wave = 0; wave < split.waves; ++wave) {
    double slowest = 0;
    for (size_t rank = 0; rank < rows.size(); ++rank)
      if (const int64_t own = rows_in_wave(rows[rank], split.waves, wave); own > 0)
        slowest = std::max(slowest, real(own) / speeds[rank]);
    total += slowest;
  }
  return total * (1 + cost_of_twice_the_waves * real(split.waves) / real(planned_waves_));
}

RowSplit Balancer::best_split(std::span<const double> speeds) const {
  const std::vector<size_t> order = dealing_order(speeds, capacities_, batch_rows_);
  RowSplit best = split_;
  double least_seconds = seconds_of(best, speeds);
  for (int64_t waves = divide_up(batch_rows_, std::ssize(order)); waves <= std::min(batch_rows_, 4 * planned_waves_);
       waves += 1 + waves / 16) {
    RowSplit candidate{std::vector<double>(speeds.size()), waves};
    for (int64_t row = 0; row < batch_rows_; ++row) ++candidate.shares[order[row / waves]];
    if (const double seconds = seconds_of(candidate, speeds); seconds < least_seconds) {
      least_seconds = seconds;
      best = std::move(candidate);
    }
  }
  return best;
}

bool Balancer::observe(std::span<const double> speeds) {
  const double fastest = std::ranges::max(speeds);
  if (fastest == 0) return false;
  std::vector<double> known(speeds.begin(), speeds.end());
  for (size_t rank = 0; rank < known.size(); ++rank)
    if (known[rank] == 0)
      known[rank] = recent_.empty() ? fastest : std::min(fastest, recent_.back()[rank] * idle_recovery);
  recent_.push_back(std::move(known));
  if (recent_.size() > sustained_steps) recent_.pop_front();
  if (recent_.size() < sustained_steps) return false;

  std::vector<double> sums(speeds.size());
  for (const std::vector<double>& step : recent_) std::ranges::transform(sums, step, sums.begin(), std::plus());
  const double ideal = real(batch_rows_) / std::accumulate(sums.begin(), sums.end(), 0.0);
  if (seconds_of(split_, sums) < worthwhile_gain * ideal) return false;
  RowSplit best = best_split(sums);
  for (const std::vector<double>& step : recent_)
    if (seconds_of(split_, step) < worthwhile_gain * seconds_of(best, step)) return false;
  split_ = std::move(best);
  return true;
}

}  // namespace ballast
