#include "io/data/packing.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "io/data/permutation.h"
#include "io/error.h"

namespace ballast {
namespace {

void pack_in_order(Layout& layout, std::span<const int32_t> lengths, const PackingSettings& settings) {
  layout.members = layout.samples;
  int64_t room = 0;
  for (int32_t at = 0; at < std::ssize(layout.members); ++at) {
    const int32_t length = lengths[layout.members[at]];
    if (!settings.pack || length > room) {
      layout.row_starts.push_back(at);
      room = settings.row_length;
    }
    room -= length;
  }
  layout.row_starts.push_back(static_cast<int32_t>(layout.members.size()));
}

// Samples of one length come in a seeded order, so that neighbours in the file don't share a row.
std::vector<int32_t> longest_first(std::span<const int32_t> samples, std::span<const int32_t> lengths, int64_t seed) {
  const Permutation order(std::ssize(samples), seed, Permutation::Purpose::packing);
  std::vector<int32_t> sorted(samples.size());
  for (int64_t at = 0; at < std::ssize(samples); ++at) sorted[at] = samples[order(at)];
  std::ranges::stable_sort(sorted, [&](int32_t a, int32_t b) { return lengths[a] > lengths[b]; });
  return sorted;
}

void pack_best_fit(Layout& layout, std::span<const int32_t> lengths, const PackingSettings& settings) {
  const std::vector<int32_t> sorted = longest_first(layout.samples, lengths, settings.seed);
  std::vector<int32_t> row_of(sorted.size());
  std::map<int64_t, std::vector<int32_t>> rows_by_room;
  int32_t row_count = 0;
  for (size_t at = 0; at < sorted.size(); ++at) {
    const int32_t length = lengths[sorted[at]];
    int64_t room = settings.row_length;
    if (const auto tightest = rows_by_room.lower_bound(length); tightest == rows_by_room.end()) {
      row_of[at] = row_count++;
    } else {
      room = tightest->first;
      row_of[at] = tightest->second.back();
      tightest->second.pop_back();
      if (tightest->second.empty()) rows_by_room.erase(tightest);
    }
    if (room > length) rows_by_room[room - length].push_back(row_of[at]);
  }

  const Permutation order(row_count, settings.seed, Permutation::Purpose::rows);
  layout.row_starts.assign(row_count + 1, 0);
  for (int32_t& row : row_of) {
    row = static_cast<int32_t>(order(row));
    ++layout.row_starts[row + 1];
  }
  std::partial_sum(layout.row_starts.begin(), layout.row_starts.end(), layout.row_starts.begin());
  std::vector<int32_t> next = layout.row_starts;
  layout.members.resize(sorted.size());
  for (size_t at = 0; at < sorted.size(); ++at) layout.members[next[row_of[at]]++] = sorted[at];
}

}  // namespace

Layout pack_rows(std::vector<int32_t> samples, std::span<const int32_t> lengths, const PackingSettings& settings) {
  Layout layout{.samples = std::move(samples)};
  if (settings.pack && settings.shuffle) {
    pack_best_fit(layout, lengths, settings);
  } else {
    pack_in_order(layout, lengths, settings);
  }
  return layout;
}

Partition hold_out(int64_t sample_count, double val_set_size, bool shuffle, int64_t seed) {
  const auto count = static_cast<double>(sample_count);
  const double wanted = val_set_size < 1 ? std::ceil(val_set_size * count) : std::floor(val_set_size);
  if (wanted >= count) {
    throw InputError("val_set_size: {} holds out {} of {} usable samples and leaves none to train on. Lower it.",
                     val_set_size, wanted, sample_count);
  }
  const int64_t train_count = sample_count - static_cast<int64_t>(wanted);
  const Permutation order(sample_count, seed, Permutation::Purpose::validation);
  Partition partition;
  partition.train.reserve(train_count);
  for (int32_t sample = 0; sample < sample_count; ++sample) {
    const bool trains = (shuffle ? order(sample) : sample) < train_count;
    (trains ? partition.train : partition.validation).push_back(sample);
  }
  return partition;
}

}  // namespace ballast
