#include "io/data/cache.h"

#include <algorithm>
#include <array>
#include <limits>
#include <stdexcept>
#include <utility>

#include "io/error.h"

namespace ballast {
namespace {

constexpr size_t flush_numbers = size_t{1} << 18;
constexpr size_t digest_length = 32;

template <typename T>
std::span<const T> numbers_in(const MappedFile& file) {
  return {reinterpret_cast<const T*>(file.bytes().data()), file.bytes().size() / sizeof(T)};
}

struct Mapping {
  explicit Mapping(const fs::path& folder)
      : path(folder),
        tokens(folder / "tokens.bin"),
        offsets(folder / "offsets.bin"),
        sums(folder / "sums.bin"),
        rows(folder / "rows.bin") {}

  // Covers all but the tokens' values.
  std::string seal(std::string_view summary) const {
    return Fingerprint()
        .add(std::ssize(tokens.bytes()))
        .add(offsets.bytes())
        .add(sums.bytes())
        .add(rows.bytes())
        .add(summary)
        .hex();
  }

  fs::path path;
  MappedFile tokens;
  MappedFile offsets;
  MappedFile sums;
  MappedFile rows;
};

std::string digest_of_tokens(const fs::path& folder) { return Fingerprint().add_contents(folder / "tokens.bin").hex(); }

// Takes a list that is preceded by its size off the front.
std::span<const int32_t> take_list(std::span<const int32_t>& numbers) {
  const std::span<const int32_t> list = numbers.subspan(1, numbers[0]);
  numbers = numbers.subspan(1 + list.size());
  return list;
}

void check_index(int64_t index, int64_t count) {
  if (index < 0 || index >= count) throw std::out_of_range(fmt::format("no item {} in a split of {}", index, count));
}

}  // namespace

struct Split::View {
  View(std::shared_ptr<const Mapping> files, std::span<const int32_t>& lists)
      : mapping(std::move(files)), samples(take_list(lists)), members(take_list(lists)), row_starts(take_list(lists)) {
    for (const int32_t number : samples) token_count += length_of(number);
  }

  // A view of some samples owns its lists.
  View(const View& whole, int64_t first, int64_t end) : mapping(whole.mapping), own_row_starts{0} {
    const auto is_kept = [&](int32_t number) { return number >= first && number < end; };
    for (size_t row = 1; row < whole.row_starts.size(); ++row) {
      std::copy_if(whole.members.begin() + whole.row_starts[row - 1], whole.members.begin() + whole.row_starts[row],
                   std::back_inserter(own_members), is_kept);
      if (std::ssize(own_members) > own_row_starts.back())
        own_row_starts.push_back(static_cast<int32_t>(own_members.size()));
    }
    samples = {std::ranges::lower_bound(whole.samples, first), std::ranges::lower_bound(whole.samples, end)};
    members = own_members;
    row_starts = own_row_starts;
    for (const int32_t number : samples) token_count += length_of(number);
  }

  int64_t length_of(int32_t number) const {
    const auto offsets = numbers_in<int64_t>(mapping->offsets);
    return offsets[number + 1] - offsets[number];
  }

  Sample sample(int32_t number) const {
    const int64_t length = length_of(number);
    const int64_t before = numbers_in<int64_t>(mapping->offsets)[number];
    const auto both = numbers_in<int32_t>(mapping->tokens).subspan(2 * before, 2 * length);
    if (checksum(std::as_bytes(both)) != numbers_in<uint64_t>(mapping->sums)[number]) {
      std::error_code ignored;
      fs::remove(mapping->path / "summary.txt", ignored);  // so that a host which checks only the layout mends it too
      throw Failure("the prepared data in {} is damaged. Run the same command, which prepares it again and goes on.",
                    text_of(mapping->path));
    }
    return {both.first(length), both.last(length), number};
  }

  std::shared_ptr<const Mapping> mapping;
  std::vector<int32_t> own_members, own_row_starts;
  std::span<const int32_t> samples;
  std::span<const int32_t> members;
  std::span<const int32_t> row_starts;
  int64_t token_count = 0;
};

int64_t Split::sample_count() const { return view_ ? std::ssize(view_->samples) : 0; }
int64_t Split::row_count() const { return view_ ? std::ssize(view_->row_starts) - 1 : 0; }
int64_t Split::token_count() const { return view_ ? view_->token_count : 0; }

Split Split::only(int64_t first, int64_t end) const { return Split(std::make_shared<const View>(*view_, first, end)); }

Sample Split::sample(int64_t index) const {
  check_index(index, sample_count());
  return view_->sample(view_->samples[index]);
}

int64_t Split::index_of(const Sample& sample) const {
  return std::ranges::lower_bound(view_->samples, sample.number) - view_->samples.begin();
}

Row halves_of(const Sample& stored) {
  const auto& [ids, labels, number, answer_start] = stored;
  const size_t edge = std::find(labels.begin() + 1, labels.end(), rejected_mark) - labels.begin();
  if (edge == labels.size()) return {stored};
  return {{ids.first(edge), labels.first(edge), number}, {ids.subspan(edge), labels.subspan(edge), number}};
}

Row Split::row(int64_t index) const {
  check_index(index, row_count());
  Row samples;
  for (int32_t at = view_->row_starts[index]; at < view_->row_starts[index + 1]; ++at) {
    std::ranges::copy(halves_of(view_->sample(view_->members[at])), std::back_inserter(samples));
  }
  return samples;
}

CacheWriter::CacheWriter(const fs::path& folder)
    : folder_(folder),
      tokens_file_(File::create(folder / "tokens.bin")),
      offsets_file_(File::create(folder / "offsets.bin")),
      sums_file_(File::create(folder / "sums.bin")) {}

void CacheWriter::add(std::span<const int32_t> ids, std::span<const int32_t> labels) {
  if (lengths_.size() + 1 == std::numeric_limits<int32_t>::max()) {
    throw InputError("the data has over {} samples, which is the limit. Train on a part of it.", lengths_.size());
  }
  fingerprint_.add(std::as_bytes(ids)).add(std::as_bytes(labels));
  pending_tokens_.insert(pending_tokens_.end(), ids.begin(), ids.end());
  pending_tokens_.insert(pending_tokens_.end(), labels.begin(), labels.end());
  pending_sums_.push_back(checksum(std::as_bytes(std::span(pending_tokens_).last(2 * ids.size()))));
  token_count_ += std::ssize(ids);
  pending_offsets_.push_back(token_count_);
  lengths_.push_back(static_cast<int32_t>(ids.size()));
  if (pending_tokens_.size() >= flush_numbers) flush();
}

void CacheWriter::flush() {
  tokens_file_.write(std::as_bytes(std::span(pending_tokens_)));
  offsets_file_.write(std::as_bytes(std::span(pending_offsets_)));
  sums_file_.write(std::as_bytes(std::span(pending_sums_)));
  pending_sums_.clear();
  pending_tokens_.clear();
  pending_offsets_.clear();
}

void CacheWriter::finish(const Layout& train, const Layout& validation, std::span<const int32_t> set_ends,
                         std::string_view report) {
  flush();
  const File rows = File::create(folder_ / "rows.bin");
  for (const Layout* layout : {&train, &validation}) {
    for (const std::vector<int32_t>* list : {&layout->samples, &layout->members, &layout->row_starts}) {
      const std::array size = {static_cast<int32_t>(list->size())};
      rows.write(std::as_bytes(std::span(size)));
      rows.write(std::as_bytes(std::span(*list)));
      fingerprint_.add(std::as_bytes(std::span(*list)));
    }
  }
  rows.write(std::as_bytes(set_ends));  // which change nothing that is learnt, and so aren't in the fingerprint
  const std::string summary = fmt::format("{}\n{}\n{}", digest_of_tokens(folder_), fingerprint_.hex(), report);
  File::create(folder_ / "summary.txt").write(fmt::format("{}\n{}", Mapping(folder_).seal(summary), summary));
}

std::optional<PreparedData> open_cache(const fs::path& folder, CacheCheck check) {
  std::string text;
  std::shared_ptr<const Mapping> mapping;
  try {
    text = read_text(folder / "summary.txt");
    mapping = std::make_shared<const Mapping>(folder);
    if (check == CacheCheck::whole && text.find(digest_of_tokens(folder)) != digest_length + 1) return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
  if (text.size() < 3 * (digest_length + 1)) return std::nullopt;
  const std::string summary = text.substr(digest_length + 1);
  if (!text.starts_with(mapping->seal(summary))) return std::nullopt;

  std::span<const int32_t> lists = numbers_in<int32_t>(mapping->rows);
  PreparedData data{.train = Split(std::make_shared<const Split::View>(mapping, lists)),
                    .validation = Split(std::make_shared<const Split::View>(mapping, lists)),
                    .fingerprint = summary.substr(digest_length + 1, digest_length),
                    .report = summary.substr(2 * (digest_length + 1))};
  for (int32_t first = 0; const int32_t end : lists)
    data.sets.push_back({.data = data.validation.only(std::exchange(first, end), end)});
  if (lists.empty() && data.validation.row_count() > 0) data.sets.push_back({.data = data.validation});
  return data;
}

}  // namespace ballast
