#include "trainer/preference/preferences.h"

#include <algorithm>
#include <deque>
#include <ranges>

namespace ballast {
namespace {

// A sample's labels are one unbroken run at its end.
int64_t answer_start(const Sample& sample) { return std::ssize(sample.ids) - count_labels({sample}); }

// One sample's prompt with another's answer, cut to the longest that a sample may be.
struct Mismatched {
  Mismatched(const Sample& asking, const Sample& answering, int64_t longest) {
    const auto prompt = asking.ids.first(answer_start(asking));
    const auto answer = answering.ids.subspan(answer_start(answering));
    ids.assign(prompt.begin(), prompt.end());
    ids.insert(ids.end(), answer.begin(), answer.begin() + std::min(std::ssize(answer), longest - std::ssize(prompt)));
    labels = ids;
    std::fill_n(labels.begin(), prompt.size(), untrained_label);
  }

  std::vector<int32_t> ids, labels;
};

}  // namespace

// Each prompt always gets the same other answer, so that the reference can be scored once. Neighbours in a file often
// share their prompt, so that answer is from half the data away, unless the config asks for file order.
std::vector<Score> Preferences::score_mismatched(const Split& data, const std::vector<Row>& rows) {
  const DataConfig& config = job_.config.data;
  const int64_t count = data.sample_count();
  const int64_t distance = config.shuffle ? count / 2 : 1;
  std::deque<Mismatched> owned;
  std::vector<Row> made;
  for (const Row& row : rows) {
    for (int64_t room = 0; const Sample& sample : row) {
      const Sample other = data.sample((data.index_of(sample) + count - distance) % count);
      const Mismatched& it = owned.emplace_back(sample, other, config.sequence_len);
      if (std::ssize(it.ids) > room) {
        made.emplace_back();
        room = config.sequence_len;
      }
      made.back().push_back({it.ids, it.labels});
      room -= std::ssize(it.ids);
    }
  }
  std::vector<Score> scores;
  for (int64_t first = 0; first < std::ssize(made); first += job_.global_batch_size()) {
    const int64_t end = std::min(first + job_.global_batch_size(), std::ssize(made));
    std::ranges::copy(passes_.score({made.begin() + first, made.begin() + end}), std::back_inserter(scores));
  }
  return scores;
}

std::vector<std::pair<int64_t, double>> Preferences::score_for_reference(const Split& data,
                                                                         const std::vector<Row>& rows) {
  const bool has_pairs = job_.config.data.has_pairs();
  const std::vector<Score> own = passes_.score(rows);
  const std::vector<Score> mismatched = has_pairs ? std::vector<Score>() : score_mismatched(data, rows);
  std::vector<std::pair<int64_t, double>> slots;
  for (size_t at = 0; const Sample& sample : rows | std::views::join) {
    slots.emplace_back(ReferenceScores::slot_of(sample.number, has_pairs && sample.is_rejected()), own[at].answer);
    if (!has_pairs) slots.emplace_back(ReferenceScores::slot_of(sample.number, true), mismatched[at].answer);
    ++at;
  }
  return slots;
}

PreferenceLoss Preferences::loss_for(const Split& data, std::vector<Row>& rows) {
  const DataConfig& config = job_.config.data;
  const auto reference_of = [&](const Sample& sample, bool is_second) {
    return reference_ != nullptr ? reference_->of(ReferenceScores::slot_of(sample.number, is_second)) : 0;
  };
  double baseline = 0;
  if (config.preference == Preference::kto) {
    const std::vector<Score> scores = score_mismatched(data, rows);
    for (size_t at = 0; const Sample& sample : rows | std::views::join)
      baseline += (scores[at++].answer - reference_of(sample, true)) / static_cast<double>(scores.size());
  }
  std::vector<Judged> judged;
  for (Sample& sample : rows | std::views::join) {
    const int64_t start = answer_start(sample);
    const bool trains_prompt = config.preference == Preference::orpo && !sample.is_rejected();
    judged.push_back({!sample.is_rejected(), static_cast<double>(trains_prompt ? start - 1 : 0),
                      static_cast<double>(std::ssize(sample.ids) - start),
                      reference_of(sample, config.has_pairs() && sample.is_rejected())});
    if (trains_prompt) sample = {sample.ids, sample.ids, sample.number, start};
  }
  return {job_.config, std::move(judged), std::max(baseline, 0.0)};
}

}  // namespace ballast
