#include "io/data/prepared.h"

#include <algorithm>
#include <array>
#include <bit>

#include "io/data/cache.h"
#include "io/data/formats.h"
#include "io/data/packing.h"
#include "io/data/pipeline.h"
#include "io/data/selection.h"
#include "io/error.h"
#include "io/hash.h"
#include "io/leftovers.h"
#include "io/log.h"

namespace ballast {
namespace {

// Raise it with any change to the cache's files, or to the tokens, labels or rows that some input gives.
constexpr int64_t format_version = 4;

// Stands for the next data set's name in a stored report, because the same files may be met again at another path.
constexpr char name_mark = '\x1F';

constexpr const char* unshuffled_notice =
    "\nShuffling is off, so every epoch takes the rows in file order. Axolotl still shuffles each epoch with "
    "`shuffle_merged_datasets: false`: remove that key to have Ballast shuffle.";

fs::path cache_root(const DataConfig& data) {
  if (!data.prepared_path.empty()) return data.prepared_path;
  if (!cache_folder().empty()) return cache_folder() / "prepared";
  throw InputError("there is no place for prepared data, because HOME isn't set. Set dataset_prepared_path.");
}

bool packs_validation(const DataConfig& data) { return data.eval_sample_packing.value_or(data.sample_packing); }

struct CacheKey {
  std::string name;
  FileChecksums files;
};

CacheKey cache_key(const Config& config, const std::vector<Source>& sources, const fs::path& model_folder,
                   int64_t vocab_size) {
  const DataConfig& data = config.data;
  Fingerprint key;
  key.add(format_version).add(vocab_size).add(config.seed).add(data.sequence_len).add(data.shuffle);
  key.add(data.sample_packing).add(packs_validation(data)).add(std::bit_cast<int64_t>(data.val_set_size));
  key.add(std::ssize(data.datasets)).add(std::ssize(data.test_datasets));
  // These add nothing unless one is set, so that data which was prepared without them is still found.
  if (data.deduplicates || data.packs_in_order || data.min_sample_len > 0 || data.excess != DataConfig::Excess::drop)
    key.add(data.deduplicates).add(data.packs_in_order).add(data.min_sample_len).add(static_cast<int64_t>(data.excess));
  if (data.test_datasets.size() > 1) key.add("with the ends of the test sets");
  FileChecksums files;
  for (const Source& source : sources) files.merge(source.add_to(key));
  add_formats(key, data, model_folder);
  return {key.hex(), std::move(files)};
}

std::string describe_rows(std::string_view name, const Layout& layout, std::span<const int32_t> lengths,
                          const DataConfig& data) {
  if (layout.samples.empty()) return "";
  int64_t tokens = 0;
  for (const int32_t sample : layout.samples) tokens += lengths[sample];
  const int64_t rows = std::ssize(layout.row_starts) - 1;
  return fmt::format("\n{}: {} {}, {} tokens, {} rows, {:.1f}% full.", name, layout.samples.size(),
                     data.has_pairs() ? "pairs" : "samples", tokens, rows,
                     100 * static_cast<double>(tokens) / static_cast<double>(rows * data.row_tokens()));
}

// Fills the cache with one list of data sets after another.
class Builder {
 public:
  Builder(const fs::path& folder, const Config& config)
      : config_(config),
        data_(config.data),
        threads_(static_cast<int>(std::clamp<int64_t>(data_.processes.value_or(usable_cores()), 1, usable_cores()))),
        writer_(folder) {}

  // Returns how many samples were kept.
  int64_t add(std::span<const Source> sources, std::span<const Encoder> encoders) {
    Tally together;
    for (size_t at = 0; at < sources.size(); ++at) {
      Tally& own = tallies_.emplace_back();
      Ledger ledger(data_.rules);
      const auto take = [&](const EncodedSample& sample) {
        ledger.add(sample.account);
        selection_.offer(sample, own);
      };
      encode_source(sources[at], encoders[at], threads_, take, config_.seed);
      own.remarks = ledger.close(sources[at].name);
      together.add(own);
      ends_.push_back(static_cast<int32_t>(writer_.lengths().size()));
      if (own.records == 0) throw InputError("{} has no records. Add some, or remove it.", sources[at].name);
    }
    if (!sources.empty() && together.kept() == 0) {
      throw InputError("{}{}: none of the {} samples can be trained on.{}", sources.front().name,
                       sources.size() > 1 ? " and the other data sets" : "", together.records,
                       together.describe_losses(data_));
    }
    return together.kept();
  }

  void finish(Partition partition, const std::string& notices) {
    PackingSettings packing{data_.row_tokens(), data_.sample_packing, data_.shuffle && !data_.packs_in_order,
                            config_.seed};
    const Layout train = pack_rows(std::move(partition.train), writer_.lengths(), packing);
    packing.pack = packs_validation(data_);
    const Layout validation = pack_rows(std::move(partition.validation), writer_.lengths(), packing);
    writer_.finish(train, validation,
                   std::span(ends_).last(data_.test_datasets.size() > 1 ? data_.test_datasets.size() : 0),
                   describe_sources() + describe_rows("Training", train, writer_.lengths(), data_) +
                       describe_rows("Validation", validation, writer_.lengths(), data_) +
                       (data_.shuffle ? "" : unshuffled_notice) + notices);
  }

 private:
  std::string describe_sources() const {
    if (tallies_.size() == 1) return tallies_.front().describe(data_);
    std::string text;
    for (size_t at = 0; at < tallies_.size(); ++at) {
      text += fmt::format("{}{}{}:\n  ", at > 0 ? "\n" : "", name_mark,
                          at < data_.datasets.size() ? "" : ", for validation");
      for (const char c : tallies_[at].describe(data_)) text += c == '\n' ? "\n  " : std::string(1, c);
    }
    return text;
  }

  const Config& config_;
  const DataConfig& data_;
  int threads_;
  CacheWriter writer_;
  Selection selection_{data_, [this](auto ids, auto labels) { writer_.add(ids, labels); }};
  std::vector<Tally> tallies_;  // for each source
  std::vector<int32_t> ends_;   // for each source, the number after that of its last sample
};

// `sources` are those of `datasets`, and then those of `test_datasets`.
void build(const fs::path& folder, const Config& config, std::span<const Source> sources, const fs::path& model_folder,
           int64_t vocab_size) {
  const DataConfig& data = config.data;
  std::vector<DatasetConfig> datasets = data.datasets;
  datasets.insert(datasets.end(), data.test_datasets.begin(), data.test_datasets.end());
  const std::string notices = review_chat_keys(config, model_folder);
  const std::vector<Encoder> encoders = encoders_for(datasets, data, model_folder, vocab_size);
  const size_t trained = data.datasets.size();
  Builder builder(folder, config);
  const int64_t kept = builder.add(sources.first(trained), encoders);
  Partition partition = hold_out(kept, data.val_set_size, data.shuffle, config.seed);
  const int64_t tested = builder.add(sources.subspan(trained), std::span(encoders).subspan(trained));
  for (int64_t number = kept; number < kept + tested; ++number) {
    partition.validation.push_back(static_cast<int32_t>(number));
  }
  builder.finish(std::move(partition), notices);
}

PreparedData with_names(PreparedData data, const DataConfig& config, const std::vector<Source>& sources,
                        const CacheKey& key) {
  const std::vector<std::string> names = short_names(config.test_datasets);
  for (size_t set = 0; set < data.sets.size(); ++set)
    data.sets[set].name = names.empty() ? "validation" : names.at(set);
  data.files = key.files;
  size_t at = 0;
  for (const Source& source : sources) {
    at = data.report.find(name_mark, at);
    if (at != std::string::npos) {
      data.report.replace(at, 1, source.name);
      at += source.name.size();
    }
    data.report += source.remarks;
  }
  return data;
}

// Renames first, so that no other process finds a part of it. That one has removed it already is no error.
void discard(const fs::path& folder) {
  const fs::path aside = temporary_sibling(folder);
  std::error_code ignored;
  fs::rename(folder, aside, ignored);
  fs::remove_all(aside, ignored);
}

}  // namespace

std::vector<std::string> short_names(std::span<const DatasetConfig> datasets) {
  constexpr std::array endings{".gz",  ".zst", ".json",    ".jsonl", ".ndjson",
                               ".csv", ".tsv", ".parquet", ".arrow", ".txt"};
  std::vector<std::string> names;
  for (const DatasetConfig& dataset : datasets) {
    fs::path file = dataset.data_files.size() == 1 ? fs::path(dataset.data_files.front()) : dataset.path;
    if (!file.has_filename()) file = file.parent_path();
    while (std::ranges::count(endings, text_of(file.extension())) > 0) file.replace_extension();
    std::string stem = file.filename();
    for (const std::string& part : {dataset.name, dataset.split}) stem += part.empty() ? "" : "-" + part;
    std::string name = stem;
    for (int number = 2; std::ranges::count(names, name) > 0; ++number) name = fmt::format("{}-{}", stem, number);
    names.push_back(std::move(name));
  }
  return names;
}

PreparedData prepare_data(const Config& config, const fs::path& model_folder, int64_t vocab_size, hub::Lookup lookup) {
  if (config.data.datasets.empty()) throw InputError("there is no data to prepare. List a file under `datasets`.");
  const std::vector<Source> sources = find_sources(config.data, lookup, config.output_dir);
  const CacheKey key = cache_key(config, sources, model_folder, vocab_size);
  const fs::path folder = cache_root(config.data) / key.name;
  const CacheCheck check = lookup == hub::Lookup::latest ? CacheCheck::whole : CacheCheck::layout;
  remove_leftovers(folder.parent_path());

  // Processes that race all build the same files, and the first to commit wins. One that is mending a damaged folder
  // may remove another's new one, which costs that one a further attempt.
  for (int attempt = 0; attempt < 3; ++attempt) {
    const bool existed = fs::exists(folder);
    if (auto prepared = open_cache(folder, check)) return with_names(*std::move(prepared), config.data, sources, key);
    if (existed) {
      log::warning("the prepared data in {} is damaged, and is being prepared again", text_of(folder));
      discard(folder);
    }
    StagedFolder staged(folder);
    build(staged.path(), config, sources, model_folder, vocab_size);
    if (cache_key(config, sources, model_folder, vocab_size).name != key.name) {
      throw InputError("the data or the tokenizer changed while it was being read. Run again once it is complete.");
    }
    std::ignore = staged.commit();
  }
  if (auto prepared = open_cache(folder, check)) return with_names(*std::move(prepared), config.data, sources, key);
  throw Failure("cannot read the prepared data in {}. Remove it, or set dataset_prepared_path.", text_of(folder));
}

}  // namespace ballast
