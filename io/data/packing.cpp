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

// The row of each sample, in the order of `sorted`, which is longest first.
struct Assignment {
  std::vector<int32_t> row_of;
  int32_t row_count = 0;
};

Assignment best_fit(std::span<const int32_t> sorted, std::span<const int32_t> lengths, int64_t row_length) {
  Assignment result{std::vector<int32_t>(sorted.size())};
  std::map<int64_t, std::vector<int32_t>> rows_by_room;
  for (size_t at = 0; at < sorted.size(); ++at) {
    const int32_t length = lengths[sorted[at]];
    int64_t room = row_length;
    if (const auto tightest = rows_by_room.lower_bound(length); tightest == rows_by_room.end()) {
      result.row_of[at] = result.row_count++;
    } else {
      room = tightest->first;
      result.row_of[at] = tightest->second.back();
      tightest->second.pop_back();
      if (tightest->second.empty()) rows_by_room.erase(tightest);
    }
    if (room > length) rows_by_room[room - length].push_back(result.row_of[at]);
  }
  return result;
}

// The samples of one length that have no row yet, as places in `sorted`.
struct Waiting {
  size_t next;
  size_t end;
};
using Stock = std::map<int64_t, Waiting, std::greater<>>;

// The longest that fills `room` exactly, alone or with one more; failing that, the longest that fits.
Stock::iterator choose(Stock& stock, int64_t room) {
  constexpr int max_tries = 128;
  const auto longest = stock.lower_bound(room);
  auto candidate = longest;
  for (int tries = 0; tries < max_tries && candidate != stock.end() && 2 * candidate->first >= room; ++tries) {
    const auto partner = stock.find(room - candidate->first);
    const bool has_partner =
        partner == candidate ? partner->second.end - partner->second.next > 1 : partner != stock.end();
    if (candidate->first == room || has_partner) return candidate;
    ++candidate;
  }
  return longest;
}

// Fills one row at a time. Where a row holds many samples, best fit leaves a gap in each, which this closes.
Assignment exact_fit(std::span<const int32_t> sorted, std::span<const int32_t> lengths, int64_t row_length) {
  Stock stock;
  for (size_t at = 0; at < sorted.size(); ++at)
    ++stock.try_emplace(lengths[sorted[at]], Waiting{at, at}).first->second.end;
  Assignment result{std::vector<int32_t>(sorted.size())};
  for (; !stock.empty(); ++result.row_count) {
    int64_t room = row_length;
    for (auto chosen = stock.begin(); chosen != stock.end(); chosen = choose(stock, room)) {
      room -= chosen->first;
      result.row_of[chosen->second.next++] = result.row_count;
      if (chosen->second.next == chosen->second.end) stock.erase(chosen);
    }
  }
  return result;
}

void pack_tightly(Layout& layout, std::span<const int32_t> lengths, const PackingSettings& settings) {
  const std::vector<int32_t> sorted = longest_first(layout.samples, lengths, settings.seed);
  Assignment best = best_fit(sorted, lengths, settings.row_length);
  if (Assignment exact = exact_fit(sorted, lengths, settings.row_length); exact.row_count < best.row_count) {
    best = std::move(exact);
  }
  auto& [row_of, row_count] = best;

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
    pack_tightly(layout, lengths, settings);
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
