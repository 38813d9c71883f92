#include "trainer/preference/losses.h"

#include <cmath>

namespace ballast {
namespace {

using Loss = PreferenceConfig::Loss;

// A number with its derivatives by the chosen and by the rejected answer's score, so that each loss is written once.
struct Value {
  Value after(double result, double slope) const { return {result, slope * by_chosen, slope * by_rejected}; }

  double number = 0;
  double by_chosen = 0;
  double by_rejected = 0;
};

Value operator+(Value a, Value b) {
  return {a.number + b.number, a.by_chosen + b.by_chosen, a.by_rejected + b.by_rejected};
}
Value operator*(double factor, Value x) { return x.after(factor * x.number, factor); }
Value operator/(Value x, double divisor) { return 1 / divisor * x; }
Value operator-(Value x) { return -1 * x; }
Value operator-(Value a, Value b) { return a + -b; }

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
Value sigmoid(Value x) { return x.after(logistic(x.number), logistic(x.number) * logistic(-x.number)); }

// -log(sigmoid(x))
Value surprise(Value x) {
  return x.after(std::max(-x.number, 0.0) + std::log1p(std::exp(-std::abs(x.number))), -logistic(-x.number));
}

// log(p / (1 - p)), from log(p). An answer that the model is certain of would make it infinite.
Value log_odds(Value x) {
  const double rest = -std::expm1(std::min(x.number, -1e-12));
  return x.after(x.number - std::log(rest), 1 / rest);
}

struct Pair {
  Value chosen, rejected;            // the answers' scores, less the reference's
  Value chosen_mean, rejected_mean;  // the same for each token
};

Value dpo_term(Loss kind, const Pair& it, double beta, double smoothing) {
  const Value margin =
      beta * (kind == Loss::sigmoid_norm ? it.chosen_mean - it.rejected_mean : it.chosen - it.rejected);
  const Value excess = it.chosen_mean - it.rejected_mean - Value{0.5 / beta};
  switch (kind) {
    case Loss::sigmoid:
    case Loss::sigmoid_norm:
      return (1 - smoothing) * surprise(margin) + smoothing * surprise(-margin);
    case Loss::robust:
      return ((1 - smoothing) * surprise(margin) - smoothing * surprise(-margin)) / (1 - 2 * smoothing);
    case Loss::hinge:
      return margin.number >= 1 ? Value() : Value{1} - margin;
    case Loss::ipo:
      return excess.after(excess.number * excess.number, 2 * excess.number);
    case Loss::apo_zero:
      return sigmoid(-beta * it.chosen) + sigmoid(beta * it.rejected);
    case Loss::apo_down:
      return sigmoid(beta * it.chosen) + sigmoid(-margin);
    case Loss::sft:
      break;  // it is a mean over the batch's tokens, and not over its pairs
  }
  return {};
}

// At the first step the model is its reference, and only rounding would tell the answers apart.
bool is_clearly_above_zero(double difference, double scores) { return difference > 1e-6 * std::abs(scores); }

}  // namespace

void Rewards::add(const Rewards& other) {
  for (const auto sum :
       {&Rewards::good, &Rewards::good_count, &Rewards::bad, &Rewards::bad_count, &Rewards::right, &Rewards::verdicts})
    this->*sum += other.*sum;
}

RewardMetrics Rewards::means() const {
  const auto mean = [](double sum, double count) { return count > 0 ? std::optional(sum / count) : std::nullopt; };
  return {mean(right, verdicts), mean(good, good_count), mean(bad, bad_count)};
}

PreferenceLoss::PreferenceLoss(const Config& config, std::vector<Judged> samples, double baseline)
    : kind_(config.data.preference.value()),
      settings_(config.preference),
      beta_(settings_.beta.value_or(0.1)),
      samples_(std::move(samples)),
      baseline_(baseline) {
  if (kind_ != Preference::ipo) return;
  settings_.losses.push_back(Loss::ipo);
  settings_.loss_weights.push_back(1);
}

void PreferenceLoss::add_pairs(std::span<const Score> scores, Outcome& outcome) const {
  const double pairs = static_cast<double>(samples_.size()) / 2;
  const bool has_reference = kind_ == Preference::dpo || kind_ == Preference::ipo;
  for (size_t at = 0; at < samples_.size(); at += 2) {
    Pair it{{scores[at].answer - samples_[at].reference, 1, 0},
            {scores[at + 1].answer - samples_[at + 1].reference, 0, 1}};
    it.chosen_mean = it.chosen / samples_[at].answer_labels;
    it.rejected_mean = it.rejected / samples_[at + 1].answer_labels;
    Value loss;
    if (kind_ == Preference::orpo) loss = beta_ * surprise(log_odds(it.chosen_mean) - log_odds(it.rejected_mean));
    if (kind_ == Preference::simpo)
      loss = surprise(beta_ * (it.chosen_mean - it.rejected_mean) - Value{settings_.simpo_gamma.value_or(0.5)});
    for (size_t term = 0; term < settings_.losses.size(); ++term)
      loss = loss + settings_.loss_weights[term] *
                        dpo_term(settings_.losses[term], it, beta_, settings_.label_smoothing.value_or(0));
    outcome.loss += loss.number / pairs;
    outcome.slopes[at].answer += loss.by_chosen / pairs;
    outcome.slopes[at + 1].answer += loss.by_rejected / pairs;

    const double good = (has_reference ? it.chosen : it.chosen_mean).number;
    const double bad = (has_reference ? it.rejected : it.rejected_mean).number;
    const bool is_right = is_clearly_above_zero(good - bad, samples_[at].reference + samples_[at + 1].reference);
    outcome.rewards.add({beta_ * good, 1, beta_ * bad, 1, is_right ? 1.0 : 0.0, 1});
  }
}

void PreferenceLoss::add_single_answers(std::span<const Score> scores, Outcome& outcome) const {
  for (size_t at = 0; at < samples_.size(); ++at) {
    const bool is_good = samples_[at].is_good;
    const double ratio = scores[at].answer - samples_[at].reference;
    const Value lead = (is_good ? 1 : -1) * Value{ratio - baseline_, 1};
    const double weight = (is_good ? settings_.desirable_weight : settings_.undesirable_weight).value_or(1);
    const Value loss = weight * sigmoid(-beta_ * lead) / static_cast<double>(samples_.size());
    outcome.loss += loss.number;
    outcome.slopes[at].answer += loss.by_chosen;
    outcome.rewards.add(is_good ? Rewards{.good = beta_ * ratio, .good_count = 1}
                                : Rewards{.bad = beta_ * ratio, .bad_count = 1});
    outcome.rewards.add(
        {.right = is_clearly_above_zero(lead.number, samples_[at].reference) ? 1.0 : 0.0, .verdicts = 1});
  }
}

// The mean loss over the labelled tokens of all the chosen samples.
void PreferenceLoss::add_supervised_term(std::span<const Score> scores, double weight, Outcome& outcome) const {
  double labels = 0;
  for (const Judged& it : samples_) labels += it.is_good ? it.prompt_labels + it.answer_labels : 0;
  for (size_t at = 0; at < samples_.size(); at += 2) {
    outcome.loss -= weight / labels * (scores[at].prompt + scores[at].answer);
    outcome.slopes[at].prompt -= weight / labels;
    outcome.slopes[at].answer -= weight / labels;
  }
}

PreferenceLoss::Outcome PreferenceLoss::of(std::span<const Score> scores) const {
  Outcome outcome{.slopes = std::vector<Score>(scores.size())};
  if (kind_ == Preference::kto) {
    add_single_answers(scores, outcome);
    return outcome;
  }
  add_pairs(scores, outcome);
  if (kind_ == Preference::orpo) add_supervised_term(scores, 1, outcome);
  if (kind_ == Preference::simpo) add_supervised_term(scores, settings_.cpo_alpha.value_or(1), outcome);
  for (size_t term = 0; term < settings_.losses.size(); ++term)
    if (settings_.losses[term] == Loss::sft) add_supervised_term(scores, settings_.loss_weights[term], outcome);
  return outcome;
}

}  // namespace ballast
