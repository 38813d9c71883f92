#include "io/data/selection.h"

#include "io/data/prepared.h"
#include "io/error.h"
#include "io/hash.h"
#include "io/random.h"

namespace ballast {

void Tally::add(const Tally& other) {
  for (const auto count :
       {&Tally::records, &Tally::too_long, &Tally::too_short, &Tally::unlabelled, &Tally::repeated, &Tally::truncated,
        &Tally::rejected, &Tally::tokens, &Tally::trained_tokens, &Tally::with_unknown_role})
    this->*count += other.*count;
  longest = std::max(longest, other.longest);
  if (unknown_role.empty()) unknown_role = other.unknown_role;
  remarks += other.remarks;
}

std::string Tally::describe_losses(const DataConfig& data) const {
  std::string text;
  if (too_long > 0)
    text += fmt::format("\nDropped {} longer than sequence_len, {}. The longest has {} tokens: raise it to keep them.",
                        too_long, data.sequence_len, longest);
  if (truncated > 0)
    text += fmt::format("\nCut {} down to sequence_len, {}, so their ends aren't trained. The longest had {} tokens.",
                        truncated, data.sequence_len, longest);
  if (too_short > 0)
    text += fmt::format("\nDropped {} shorter than min_sample_len, {}.", too_short, data.min_sample_len);
  if (repeated > 0) text += fmt::format("\nDropped {} that repeat an earlier sample.", repeated);
  if (unlabelled > 0)
    text += fmt::format("\nDropped {} with no trained token after the first. Check their labels, or roles_to_train.",
                        unlabelled);
  if (with_unknown_role > 0)
    text +=
        fmt::format("\nFound {} with an unknown role, such as {:.40}. It is trained only if roles_to_train lists it.",
                    with_unknown_role, unknown_role);
  return text + remarks;
}

std::string Tally::describe(const DataConfig& data) const {
  const std::string verdicts = data.preference == Preference::kto
                                   ? fmt::format(" {} are desirable, and {} are not.", kept() - rejected, rejected)
                                   : "";
  return fmt::format("Kept {} of {} {}, with {} tokens, of which {:.1f}% are trained.{}{}", kept(), records,
                     data.has_pairs() ? "pairs" : "samples", tokens,
                     100 * static_cast<double>(trained_tokens) / static_cast<double>(std::max<int64_t>(tokens, 1)),
                     verdicts, describe_losses(data));
}

void Selection::offer(const EncodedSample& record, Tally& tally) {
  const auto offer_alone = [&](const EncodedSample& sample) { offer_together({&sample, 1}, tally); };
  if (data_.has_pairs()) {
    offer_together(record.answers, tally);
  } else if (data_.preference) {
    std::ranges::for_each(record.answers, offer_alone);
  } else {
    for_each_piece(record, data_.sequence_len, offer_alone);
  }
}

// A pair is kept or dropped whole.
void Selection::offer_together(std::span<const EncodedSample> halves, Tally& tally) {
  ++tally.records;
  if (const std::string& role = halves.front().unknown_role; !role.empty() && tally.with_unknown_role++ == 0)
    tally.unknown_role = role;
  const auto [shortest, longest] = std::ranges::minmax_element(halves, {}, &EncodedSample::length);
  tally.longest = std::max(tally.longest, longest->length());
  const bool is_long = longest->length() > data_.sequence_len;
  if (is_long && data_.excess == DataConfig::Excess::raise)
    throw InputError("it has {} tokens, and sequence_len is {}. Raise that, or change excess_length_strategy.",
                     longest->length(), data_.sequence_len);
  if (is_long && data_.excess == DataConfig::Excess::drop) {
    ++tally.too_long;
    return;
  }
  if (shortest->length() < data_.min_sample_len) {
    ++tally.too_short;
    return;
  }

  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  int64_t trained = 0;
  for (const EncodedSample& half : halves) {
    const int64_t length = std::min(half.length(), data_.sequence_len);
    // Nothing comes before the first token to predict it from.
    const int64_t own =
        length == 0 ? 0
                    : length - 1 - std::count(half.labels.begin() + 1, half.labels.begin() + length, untrained_label);
    if (own == 0) {
      ++(is_long ? tally.too_long : tally.unlabelled);
      return;
    }
    trained += own;
    ids.insert(ids.end(), half.ids.begin(), half.ids.begin() + length);
    labels.insert(labels.end(), half.labels.begin(), half.labels.begin() + length);
  }
  if (data_.deduplicates &&
      !seen_.insert(mix(checksum(std::as_bytes(std::span(ids))), checksum(std::as_bytes(std::span(labels))))).second) {
    ++tally.repeated;
    return;
  }
  tally.truncated += is_long ? 1 : 0;
  tally.rejected += labels.front() == rejected_mark ? 1 : 0;
  tally.tokens += std::ssize(ids);
  tally.trained_tokens += trained;
  keep_(ids, labels);
}

}  // namespace ballast
