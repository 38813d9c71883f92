#include "trainer/step/passes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "io/activity.h"

namespace ballast {
namespace {

constexpr int embedding = Parameters::embedding_unit;
constexpr double shortest_timed_seconds = 0.05;

size_t count_samples(const std::vector<Row>& rows) {
  return std::transform_reduce(rows.begin(), rows.end(), size_t{0}, std::plus(),
                               [](const Row& row) { return row.size(); });
}

}  // namespace

Passes::Passes(RankState& rank, const RowSplit& split)
    : rank_(rank),
      split_(split),
      model_(rank.job.model),
      parameters_(rank.job.parameters),
      weights_(rank),
      gradients_(rank),
      shared_rows_(rank),
      bindings_(rank, shared_rows_),
      inputs_(rank),
      feed_(rank.job, rank.row_group, rank.buffers.activations, rank.device, rank.memory),
      routing_(rank) {
  rank.device.zero(Stream::compute, rank.memory[rank.buffers.activations.totals]);
}

void Passes::compute(size_t part, const Wave& wave, bool trains,
                     const std::function<void(const Pass&, const MicroBatch&)>& work) {
  std::vector<Weights> weights = bindings_.weights_of(part, weights_, trains ? &gradients_ : nullptr);
  const Timestamp start = rank_.device.stamp(Stream::compute);
  for (const MicroBatch& batch : wave) {
    work(bindings_.pass(part, weights, batch), batch);
    ++activity.work;
  }
  busy_.emplace_back(start, rank_.device.stamp(Stream::compute));
  if (std::ranges::any_of(weights, [](const Weights& it) { return it.base.write == Write::replace; }))
    throw std::logic_error("a weight's gradient was never written");
}

// The groups of all the blocks take turns in two slots, so the last of one block prefetches the first of the next.
void Passes::for_groups(size_t part, bool backward, const std::function<void(int group)>& work) {
  const PlacedPart& placed = parameters_.parts[part];
  const int step = backward ? -1 : 1;
  if (placed.groups == 0) work(0);
  for (int turn = 0; turn < placed.groups; ++turn) {
    const int group = backward ? placed.groups - 1 - turn : turn;
    const int unit = placed.unit + 1 + group;
    weights_.acquire(unit);
    int next = unit + step;
    while (next > 0 && next < std::ssize(parameters_.units) && !parameters_.units[next].is_group) next += step;
    if (next > 0 && next < std::ssize(parameters_.units)) weights_.prefetch(next);
    work(group);
    weights_.release(unit);
  }
}

void Passes::forward(const Wave& wave, bool trains, const AfterUnit& after_unit) {
  for (size_t part = 0; part < head_part_; ++part) {
    const int unit = parameters_.parts[part].unit;
    const int64_t block = static_cast<int64_t>(part) - 1;
    weights_.acquire(unit);
    weights_.prefetch(parameters_.parts[part + 1].unit);
    MixtureTurn turn = trains && part > 0 ? routing_.forward_turn(block) : MixtureTurn();
    for_groups(part, false, [&](int group) {
      turn.group = group;
      compute(part, wave, false, [&](const Pass& pass, const MicroBatch& batch) {
        if (part == 0) {
          model_.embedding().forward(pass, batch.hidden);
          return;
        }
        if (trains && group == 0) inputs_.save(block, batch);
        model_.design().blocks[block].forward(pass.in_turn(turn), batch.hidden);
      });
    });
    weights_.release(unit);
    if (after_unit) after_unit(unit);
  }
}

void Passes::head(const Wave& wave, std::optional<float> gradient_scale, int64_t first_total) {
  weights_.acquire(parameters_.head_unit);
  compute(head_part_, wave, gradient_scale.has_value(), [&](const Pass& pass, const MicroBatch& batch) {
    model_.head().run(pass, batch.hidden,
                      slice(rank_.span_of<double>(rank_.buffers.activations.totals), first_total, 2), gradient_scale);
  });
  weights_.release(parameters_.head_unit);
}

// It is collective, since a sample's tokens may lie on several ranks.
void Passes::add_scores(const Wave& wave, std::span<Score> scores) {
  head(wave, {}, 2);  // the step's own totals come from the pass that finds the gradient
  std::vector<double> sums(2 * scores.size());
  for (const MicroBatch& batch : wave) {
    std::vector<float> losses(batch.tokens.label_losses.size());
    rank_.memory.read(std::as_bytes(batch.tokens.label_losses), std::as_writable_bytes(std::span(losses)));
    for (auto next = losses.begin(); const auto& [sample, is_answer, count] : batch.label_runs) {
      sums[2 * sample + (is_answer ? 1 : 0)] -= std::accumulate(next, next + count, 0.0);
      next += count;
    }
  }
  rank_.device.drain(Stream::network);
  rank_.world.sum(sums);
  for (size_t at = 0; at < scores.size(); ++at)
    scores[at] = {scores[at].prompt + sums[2 * at], scores[at].answer + sums[2 * at + 1]};
}

void Passes::weigh_labels(const Wave& wave, std::span<const Score> slopes) {
  for (const MicroBatch& batch : wave) {
    std::vector<float> weights;
    for (const auto& [sample, is_answer, count] : batch.label_runs)
      weights.insert(weights.end(), count,
                     -static_cast<float>(is_answer ? slopes[sample].answer : slopes[sample].prompt));
    const ConstBytes bytes = std::as_bytes(std::span(weights));
    rank_.memory.write(bytes,
                       rank_.memory.at(rank_.buffers.activations.label_weights, batch.index).first(bytes.size()));
  }
}

void Passes::reduce(int unit, WavePosition position) {
  gradients_.reduce(unit, position);
  if (early_updates_ != nullptr) early_updates_->update(unit);
}

void Passes::backward_block(size_t part, const Wave& wave, WavePosition position) {
  const int unit = parameters_.parts[part].unit;
  const bool has_groups = parameters_.parts[part].groups > 0;
  const int64_t block = static_cast<int64_t>(part) - 1;
  weights_.acquire(unit);
  gradients_.begin(unit, position, !wave.empty() && !has_groups);  // every group adds to the router's
  if (block > 0) weights_.prefetch(parameters_.parts[part - 1].unit);
  MixtureTurn turn = routing_.backward_turn();
  for_groups(part, true, [&](int group) {
    turn.group = group;
    if (has_groups) gradients_.begin(unit + 1 + group, position, !wave.empty());
    compute(part, wave, true, [&](const Pass& pass, const MicroBatch& batch) {
      model_.design().blocks[block].backward(pass.in_turn(turn), inputs_.restore(block, batch), batch.hidden);
      inputs_.release();
    });
    if (has_groups) reduce(unit + 1 + group, position);
  });
  weights_.release(unit);
  reduce(unit, position);
}

void Passes::backward(const Wave& wave, WavePosition position, float gradient_scale,
                      const EarlyUpdates* early_updates) {
  // A tied head's gradient waits in its slot for the embedding's, and the two are reduced as one.
  const bool tied = parameters_.head_unit == embedding;
  gradients_.begin(parameters_.head_unit, position, !wave.empty());
  head(wave, gradient_scale);
  if (position.last && early_updates != nullptr) {
    rank_.device.drain(Stream::network);
    if (early_updates->begin(read_totals()[0])) early_updates_ = early_updates;
  }
  if (!tied) reduce(parameters_.head_unit, position);

  for (size_t part = head_part_ - 1; part > 0; --part) backward_block(part, wave, position);

  // The embedding's backward pass reads no weights, so they aren't gathered again.
  if (!tied) gradients_.begin(embedding, position, !wave.empty());
  compute(0, wave, true,
          [&](const Pass& pass, const MicroBatch& batch) { model_.embedding().backward(pass, batch.hidden); });
  reduce(embedding, position);
  early_updates_ = nullptr;
}

std::vector<PlacedRow> Passes::own_rows(const std::vector<Row>& rows) const {
  const std::vector<int64_t> counts = divide_rows(std::ssize(rows), split_.shares);
  const int64_t group = rank_.world.rank() / rank_.settings.row_ranks;
  const int64_t first = std::accumulate(counts.begin(), counts.begin() + group, int64_t{0});
  std::vector<PlacedRow> own;
  for (int64_t place = 0, sample = 0; place < first + counts[group]; sample += std::ssize(rows[place++]))
    if (place >= first) own.push_back({rows[place], place, sample});
  return own;
}

void Passes::for_waves(const std::vector<Row>& rows, std::optional<uint64_t> dropout_seed,
                       const std::function<void(const Wave&, WavePosition)>& work) {
  const int64_t rows_each = rank_.plan.division->workload(rank_.settings, rank_.world.rank()).micro_batch_rows;
  const std::vector<PlacedRow> own = own_rows(rows);
  std::span<const PlacedRow> left = own;
  for (int64_t number = 0; number < split_.waves; ++number) {
    const auto taken = slice(left, 0, rows_in_wave(std::ssize(own), split_.waves, number));
    left = left.subspan(taken.size());
    const Wave wave = feed_.send(taken, rows_each, dropout_seed);
    for (const MicroBatch& batch : wave) tokens_ += batch.tokens.sample_edges.back();
    work(wave, {number == 0, number + 1 == split_.waves});
  }
}

std::array<double, 2> Passes::read_totals() {
  std::array<double, 2> totals{};
  rank_.memory.read(rank_.memory[rank_.buffers.activations.totals].first(sizeof totals),
                    std::as_writable_bytes(std::span(totals)));
  return totals;
}

LossTotals Passes::take_totals() {
  const std::array<double, 2> totals = read_totals();
  rank_.device.zero(Stream::compute, rank_.memory[rank_.buffers.activations.totals]);
  double seconds = 0;
  for (const auto& [start, end] : std::exchange(busy_, {})) seconds += rank_.device.seconds_between(start, end);
  for (const auto& [start, end] : shared_rows_.take_waits()) seconds -= rank_.device.seconds_between(start, end);
  const auto tokens = static_cast<double>(std::exchange(tokens_, 0));
  return {totals[0], totals[1], seconds < shortest_timed_seconds ? 0 : tokens / seconds};
}

LossTotals Passes::forward_and_backward(const std::vector<Row>& rows, uint64_t dropout_seed, double loss_scale,
                                        double labels, const EarlyUpdates* early_updates, const Objective* objective) {
  routing_.start(rows, loss_scale);
  std::vector<Score> scores(objective != nullptr ? count_samples(rows) : 0);
  for_waves(rows, dropout_seed, [&](const Wave& wave, WavePosition position) {
    forward(wave, true);
    for (const MicroBatch& batch : wave) shared_rows_.sum_row_shares(batch);
    if (objective != nullptr) {
      add_scores(wave, scores);
      weigh_labels(wave, objective->slopes(scores));
    }
    backward(wave, position, static_cast<float>(objective != nullptr ? loss_scale : loss_scale / labels),
             early_updates);
  });
  LossTotals totals = take_totals();
  totals.scores = std::move(scores);
  return totals;
}

std::vector<Score> Passes::score(const std::vector<Row>& rows) {
  std::vector<Score> scores(count_samples(rows));
  for_waves(rows, {}, [&](const Wave& wave, WavePosition) {
    forward(wave, false);
    add_scores(wave, scores);
  });
  take_totals();
  return scores;
}

LossTotals Passes::evaluate(const std::vector<Row>& rows) {
  for_waves(rows, {}, [&](const Wave& wave, WavePosition) {
    forward(wave, false);
    head(wave, {});
  });
  return take_totals();
}

void Passes::predict(std::span<const Unfinished> samples, bool only_last,
                     const std::function<void(int64_t, std::span<float>)>& take) {
  const Wave wave = samples.empty() ? Wave() : Wave{feed_.send(samples, only_last)};
  forward(wave, false);
  weights_.acquire(parameters_.head_unit);
  compute(head_part_, wave, false, [&](const Pass& pass, const MicroBatch& batch) {
    std::vector<float> row(static_cast<size_t>(model_.vocab_size()));
    for (int64_t sample = 0; sample < std::ssize(samples);) {
      const Matrix logits = model_.head().logits(pass, batch.hidden, sample);
      for (int64_t at = 0; at < logits.rows; ++at) {
        rank_.memory.read(logits.row_range(at, 1).bytes(), std::as_writable_bytes(std::span(row)));
        take(sample++, row);
      }
    }
  });
  weights_.release(parameters_.head_unit);
  take_totals();
}

std::vector<Passes::Fault> Passes::find_faults(const std::vector<Row>& rows, uint64_t dropout_seed) {
  const std::vector<PlacedRow> own = own_rows(rows);
  const int64_t most_rows = std::ranges::max(divide_rows(std::ssize(rows), split_.shares));
  std::vector<Fault> faults;
  for (int64_t index = 0; index < most_rows; ++index) {
    const auto row = index < std::ssize(own) ? slice<const PlacedRow>(own, index, 1) : std::span<const PlacedRow>();
    const Wave wave = feed_.send(row, 1, dropout_seed);
    std::optional<int> first_bad;
    const auto check_totals = [&](int unit) {
      if (!std::isfinite(take_totals().loss) && !first_bad) first_bad = unit;
    };
    forward(wave, false, [&](int unit) {
      for (const MicroBatch& batch : wave)
        rank_.device.kernels(Stream::compute)
            .sum_squares(batch.hidden, rank_.span_of<double>(rank_.buffers.activations.totals));
      check_totals(unit);
    });
    head(wave, {});
    check_totals(parameters_.head_unit);
    if (first_bad) faults.push_back({row.front().place, *first_bad});
  }
  return faults;
}

}  // namespace ballast
