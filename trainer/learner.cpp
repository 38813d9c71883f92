#include "trainer/learner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "io/log.h"
#include "io/progress.h"
#include "io/random.h"
#include "trainer/plan/estimate.h"

namespace ballast {
namespace {

struct Batch {
  Batch(const Split& data, const std::vector<int64_t>& row_numbers) {
    for (const int64_t number : row_numbers) tokens += count_tokens(rows.emplace_back(data.row(number)));
  }

  double labels() const {
    return static_cast<double>(std::transform_reduce(rows.begin(), rows.end(), int64_t{0}, std::plus(), count_labels));
  }

  double flops(const ModelFlops& model) const {
    double total = labels() * model.of_label();
    for (const Row& row : rows)
      for (const Sample& sample : row) total += model.of_sample(std::ssize(sample.ids));
    return total;
  }

  std::vector<Row> rows;
  int64_t tokens = 0;
};

std::string list_rows(std::span<const int64_t> numbers) {
  constexpr size_t most = 16;
  std::string text = numbers.size() == 1 ? "row" : "rows";
  for (size_t index = 0; index < std::min(most, numbers.size()); ++index)
    text += fmt::format("{} {}", index == 0 ? "" : ",", numbers[index] + 1);
  return numbers.size() > most ? text + fmt::format(" and {} more", numbers.size() - most) : text;
}

[[noreturn]] void stop_early(const RankState& rank, int64_t step, const std::string& problem,
                             bool has_updated = false) {
  throw SharedError(ExitStatus::failed,
                    fmt::format("Step {}: {}. {} checkpoint holds this step. Check the "
                                "model's weights, and try a lower learning_rate{}.",
                                step, problem, has_updated ? "No" : "The weights weren't updated, and no",
                                rank.job.scales_loss() ? ", or bf16 or fp32 in place of fp16" : ""));
}

}  // namespace

std::vector<int64_t> rows_of_batch(const Split& data, int64_t batch_size, int64_t batch) {
  std::vector<int64_t> numbers(static_cast<size_t>(std::min(batch_size, data.row_count() - batch * batch_size)));
  std::iota(numbers.begin(), numbers.end(), batch * batch_size);
  return numbers;
}

Learner::Learner(RankState& rank)
    : rank_(rank),
      flops_(rank.job),
      balancer_(Balancer::of(rank.job, rank.plan)),
      passes_(rank, balancer_.split()),
      preferences_(rank.job, passes_),
      optimizer_(rank),
      loss_scale_{rank.job.scales_loss()},
      updates_early_(may_update_early(rank.job) && rank.settings.offload_optimizer.units() > 0) {}

StepResult Learner::step(int64_t step, const Split& data, const std::vector<int64_t>& row_numbers, double learning_rate,
                         const std::function<void()>& before_update) {
  Batch batch(data, row_numbers);
  std::optional<PreferenceLoss> objective;
  if (rank_.job.config.data.preference) objective = preferences_.loss_for(data, batch.rows);
  const double labels = batch.labels();
  const uint64_t dropout_seed = mix(static_cast<uint64_t>(rank_.job.config.seed), static_cast<uint64_t>(step));
  // A loss that isn't finite leaves the weights as they are, so that its cause can be found.
  const EarlyUpdates early{[&](double loss) {
                             rank_.world.sum(std::span(&loss, 1));
                             before_update();
                             return std::isfinite(loss);
                           },
                           [&](int unit) { optimizer_.update_early(unit, {step, learning_rate, 1}); }};
  while (true) {
    const double scale = loss_scale_.value;
    const LossTotals own = passes_.forward_and_backward(
        batch.rows, dropout_seed, scale, labels, updates_early_ ? &early : nullptr, objective ? &*objective : nullptr);

    std::vector<double> sums = passes_.gradient_squares();
    const size_t units = sums.size();
    sums.insert(sums.end(), {own.loss, own.correct});
    sums.resize(units + 2 + rank_.world.size());
    sums[units + 2 + rank_.world.rank()] = own.speed;
    std::ranges::copy(passes_.routing().take(batch.rows), std::back_inserter(sums));
    rank_.world.sum(sums);
    const auto squares = std::span(sums).first(units);
    const auto judged = objective ? objective->of(own.scores) : PreferenceLoss::Outcome{sums[units] / labels};
    const double loss = judged.loss;
    const double norm = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0)) / scale;

    if (!std::isfinite(loss)) stop_early(rank_, step, explain_loss(data, row_numbers, dropout_seed));
    if (std::isfinite(norm)) {
      const double limit = rank_.job.config.optimizer.max_grad_norm;
      const double clipping = limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
      before_update();
      optimizer_.update({step, learning_rate, clipping / scale});
      loss_scale_.count_good_step();
      rebalance(std::span(sums).subspan(units + 2, rank_.world.size()));
      return {loss,
              sums[units + 1] / labels,
              norm,
              batch.tokens,
              batch.flops(flops_),
              passes_.routing().metrics_of(std::span(sums).subspan(units + 2 + rank_.world.size())),
              judged.rewards.means()};
    }
    if (!loss_scale_.lower()) {
      // Gradients flow backwards, so the last unit that isn't finite is where it began.
      size_t unit = units - 1;
      while (unit > 0 && std::isfinite(squares[unit])) --unit;
      stop_early(rank_, step,
                 fmt::format("the gradient of {} isn't finite on {} of the prepared data{}",
                             rank_.job.parameters.units[unit].name, list_rows(row_numbers),
                             loss_scale_.dynamic ? ", even at the lowest loss scale" : ""),
                 updates_early_);
    }
    log::info("Step {} overflowed fp16: repeating it with a loss scale of {}", step, loss_scale_.value);
  }
}

void Learner::rebalance(std::span<const double> speeds) {
  if (!rank_.job.rebalances()) return;
  // Ranks that share their rows go at the pace of the slowest.
  const int64_t size = rank_.settings.row_ranks;
  std::vector<double> of_groups(balancer_.split().shares.size());
  for (int64_t rank = 0; rank < std::ssize(speeds); ++rank)
    if (double& pace = of_groups[rank / size]; pace == 0 || (speeds[rank] > 0 && speeds[rank] < pace))
      pace = speeds[rank];
  if (!balancer_.observe(of_groups)) return;
  const std::vector<double>& rows = balancer_.split().shares;
  const auto [fewest, most] = std::ranges::minmax_element(rows);
  log::info("Dealing the rows anew, by the ranks' speeds: from {} for rank {} to {} for rank {}", *fewest,
            (fewest - rows.begin()) * size, *most, (most - rows.begin()) * size);
}

std::string Learner::explain_loss(const Split& data, const std::vector<int64_t>& row_numbers, uint64_t dropout_seed) {
  const auto size = static_cast<size_t>(rank_.settings.row_ranks);
  std::vector<double> units(row_numbers.size() * size);  // from 1, for each row and each rank that shares it
  for (const Passes::Fault& fault : passes_.find_faults(Batch(data, row_numbers).rows, dropout_seed))
    units[fault.place * size + rank_.row_group.index()] = fault.unit + 1;
  rank_.world.sum(units);
  std::vector<int64_t> faulty;
  size_t earliest = rank_.job.parameters.units.size() - 1;
  for (size_t place = 0; place < units.size(); ++place) {
    if (units[place] == 0) continue;
    if (faulty.empty() || faulty.back() != row_numbers[place / size]) faulty.push_back(row_numbers[place / size]);
    earliest = std::min(earliest, static_cast<size_t>(units[place]) - 1);
  }
  if (faulty.empty()) return fmt::format("the loss isn't finite on {} of the prepared data", list_rows(row_numbers));
  return fmt::format("the loss isn't finite on {} of the prepared data, from the output of {} on", list_rows(faulty),
                     rank_.job.parameters.units[earliest].name);
}

std::vector<std::pair<int64_t, double>> Learner::score_for_reference(const Split& data,
                                                                     const std::vector<int64_t>& row_numbers) {
  auto scores = preferences_.score_for_reference(data, Batch(data, row_numbers).rows);
  if (std::ranges::all_of(scores, [](const auto& it) { return std::isfinite(it.second); })) return scores;
  throw SharedError(
      ExitStatus::failed,
      fmt::format("For the reference, {}. Check the model's weights{}.", explain_loss(data, row_numbers, 0),
                  rank_.job.scales_loss() ? ", or use bf16 or fp32 in place of fp16" : ""));
}

std::optional<Evaluation> Learner::evaluate(const PreparedData& data, const std::function<bool()>& must_stop) {
  int64_t total = 0;
  for (const EvaluationSet& set : data.sets) total += set.data.row_count();
  Progress progress("Evaluating", Progress::Unit::count, total);
  const int64_t batch_size = rank_.job.global_batch_size();
  int64_t done = 0;
  double all_losses = 0;
  double all_counts = 0;
  Rewards rewards;
  NamedLosses set_losses;
  for (const auto& [name, split] : data.sets) {
    std::array<double, 1> own_loss{};
    double judged_loss = 0;  // which every rank has whole
    double count = 0;
    for (int64_t number = 0; number * batch_size < split.row_count(); ++number) {
      if (done > 0 && must_stop()) {
        log::info("The evaluation stops after {} of {} rows, and is done again when the run goes on", done, total);
        return {};
      }
      Batch batch(split, rows_of_batch(split, batch_size, number));
      if (rank_.job.config.data.preference) {
        const PreferenceLoss objective = preferences_.loss_for(data.validation, batch.rows);
        const PreferenceLoss::Outcome outcome = objective.of(passes_.score(batch.rows));
        judged_loss += outcome.loss * outcome.rewards.verdicts;
        count += outcome.rewards.verdicts;
        rewards.add(outcome.rewards);
      } else {
        own_loss[0] += passes_.evaluate(batch.rows).loss;
        count += batch.labels();
      }
      progress.update(done += std::ssize(batch.rows));
    }
    rank_.world.sum(own_loss);
    all_losses += own_loss[0] + judged_loss;
    all_counts += count;
    if (count > 0) set_losses.emplace_back(name, (own_loss[0] + judged_loss) / count);
  }
  return Evaluation{all_losses / all_counts, rewards.means(), std::move(set_losses)};
}

}  // namespace ballast
