#include "io/data/prepared.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "io/data/cache.h"
#include "io/data/formats.h"
#include "io/data/packing.h"
#include "io/data/pipeline.h"
#include "io/data/records.h"
#include "io/error.h"
#include "io/hash.h"
#include "io/log.h"

namespace ballast {
namespace {

// Raise it with any change to the cache's files, or to the tokens, labels or rows that some input gives.
constexpr int64_t format_version = 2;

fs::path cache_root(const DataConfig& data) {
  if (!data.prepared_path.empty()) return data.prepared_path;
  if (!cache_folder().empty()) return cache_folder() / "prepared";
  throw InputError("there is no place for prepared data, because HOME isn't set. Set dataset_prepared_path.");
}

bool packs_validation(const DataConfig& data) { return data.eval_sample_packing.value_or(data.sample_packing); }

std::string cache_key(const Config& config, const fs::path& model_folder, int64_t vocab_size) {
  const DataConfig& data = config.data;
  Fingerprint key;
  key.add(format_version).add(vocab_size).add(config.seed).add(data.sequence_len).add(data.shuffle);
  key.add(data.sample_packing).add(packs_validation(data)).add(std::bit_cast<int64_t>(data.val_set_size));
  key.add(std::ssize(data.datasets));
  for (const DatasetConfig& dataset : data.datasets) key.add_contents(dataset.path);
  add_formats(key, data, model_folder);
  return key.hex();
}

// Decides which samples are kept, and counts.
struct Tally {
  bool keeps(const EncodedSample& sample, int64_t sequence_len) {
    ++records;
    if (!sample.unknown_role.empty() && with_unknown_role++ == 0) unknown_role = sample.unknown_role;
    longest = std::max(longest, std::ssize(sample.ids));
    if (std::ssize(sample.ids) > sequence_len) {
      ++too_long;
      return false;
    }
    // Nothing comes before the first token to predict it from.
    const auto trained = sample.labels.empty() ? 0
                                               : std::count_if(sample.labels.begin() + 1, sample.labels.end(),
                                                               [](int32_t label) { return label != untrained_label; });
    if (trained == 0) {
      ++unlabelled;
      return false;
    }
    tokens += std::ssize(sample.ids);
    trained_tokens += trained;
    if (sample.lost_reasoning) ++lost_reasoning;
    return true;
  }

  int64_t kept() const { return records - too_long - unlabelled; }

  int64_t records = 0;
  int64_t too_long = 0;
  int64_t unlabelled = 0;
  int64_t longest = 0;
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  int64_t lost_reasoning = 0;
  int64_t with_unknown_role = 0;
  std::string unknown_role;  // the first
};

double percent(int64_t part, int64_t whole) { return 100 * static_cast<double>(part) / static_cast<double>(whole); }

std::string describe_losses(const Tally& tally, int64_t sequence_len) {
  std::string text;
  if (tally.too_long > 0) {
    text += fmt::format("\nDropped {} longer than sequence_len, {}. The longest has {} tokens: raise it to keep them.",
                        tally.too_long, sequence_len, tally.longest);
  }
  if (tally.unlabelled > 0) {
    text += fmt::format("\nDropped {} with no trained token after the first. Check their labels, or roles_to_train.",
                        tally.unlabelled);
  }
  if (tally.with_unknown_role > 0) {
    text +=
        fmt::format("\nFound {} with an unknown role, such as {:.40}. It is trained only if roles_to_train lists it.",
                    tally.with_unknown_role, tally.unknown_role);
  }
  if (tally.lost_reasoning > 0) {
    text += fmt::format("\nThe chat template leaves out some or all of the reasoning in {}.", tally.lost_reasoning);
  }
  return text;
}

std::string describe_rows(std::string_view name, const Layout& layout, std::span<const int32_t> lengths,
                          int64_t sequence_len) {
  if (layout.samples.empty()) return "";
  int64_t tokens = 0;
  for (const int32_t sample : layout.samples) tokens += lengths[sample];
  const int64_t rows = std::ssize(layout.row_starts) - 1;
  return fmt::format("\n{}: {} samples, {} tokens, {} rows, {:.1f}% full.", name, layout.samples.size(), tokens, rows,
                     percent(tokens, rows * sequence_len));
}

void build(const fs::path& folder, const Config& config, const fs::path& model_folder, int64_t vocab_size) {
  const DataConfig& data = config.data;
  const std::vector<Encoder> encoders = encoders_for(data.datasets, data, model_folder, vocab_size);
  const auto threads =
      static_cast<int>(std::clamp<int64_t>(data.processes.value_or(usable_cores()), 1, usable_cores()));
  CacheWriter writer(folder);
  Tally tally;
  for (size_t at = 0; at < encoders.size(); ++at) {
    const fs::path& path = data.datasets[at].path;
    const Tally before = tally;
    encode_file(path, encoders[at], threads, [&](const EncodedSample& sample) {
      if (tally.keeps(sample, data.sequence_len)) writer.add(sample.ids, sample.labels);
    });
    if (tally.records == before.records) throw InputError("{} has no records. Add some, or remove it.", text_of(path));
  }
  const std::string losses = describe_losses(tally, data.sequence_len);
  if (tally.kept() == 0) {
    throw InputError("{}{}: none of the {} samples can be trained on.{}", text_of(data.datasets.front().path),
                     data.datasets.size() > 1 ? " and the other data sets" : "", tally.records, losses);
  }

  Partition partition = hold_out(tally.kept(), data.val_set_size, data.shuffle, config.seed);
  PackingSettings packing{data.sequence_len, data.sample_packing, data.shuffle, config.seed};
  const Layout train = pack_rows(std::move(partition.train), writer.lengths(), packing);
  packing.pack = packs_validation(data);
  const Layout validation = pack_rows(std::move(partition.validation), writer.lengths(), packing);
  writer.finish(train, validation,
                fmt::format("Kept {} of {} samples, with {} tokens, of which {:.1f}% are trained.{}{}{}", tally.kept(),
                            tally.records, tally.tokens, percent(tally.trained_tokens, tally.tokens), losses,
                            describe_rows("Training", train, writer.lengths(), data.sequence_len),
                            describe_rows("Validation", validation, writer.lengths(), data.sequence_len)));
}

// Renames first, so that no other process finds a part of it. That one has removed it already is no error.
void discard(const fs::path& folder) {
  const fs::path aside = temporary_sibling(folder);
  std::error_code ignored;
  fs::rename(folder, aside, ignored);
  fs::remove_all(aside, ignored);
}

}  // namespace

PreparedData prepare_data(const Config& config, const fs::path& model_folder, int64_t vocab_size) {
  if (config.data.datasets.empty()) throw InputError("there is no data to prepare. List a file under `datasets`.");
  for (const DatasetConfig& dataset : config.data.datasets) {
    const RecordReader refuses_a_wrong_file_unread(dataset.path);
  }
  const std::string key = cache_key(config, model_folder, vocab_size);
  const fs::path folder = cache_root(config.data) / key;

  // Processes that race all build the same files, and the first to commit wins. One that is mending a damaged folder
  // may remove another's new one, which costs that one a further attempt.
  for (int attempt = 0; attempt < 3; ++attempt) {
    const bool existed = fs::exists(folder);
    if (auto prepared = open_cache(folder)) return *std::move(prepared);
    if (existed) {
      log::warning("the prepared data in {} is damaged, and is being prepared again", text_of(folder));
      discard(folder);
    }
    StagedFolder staged(folder);
    build(staged.path(), config, model_folder, vocab_size);
    if (cache_key(config, model_folder, vocab_size) != key) {
      throw InputError("the data or the tokenizer changed while it was being read. Run again once it is complete.");
    }
    std::ignore = staged.commit();
  }
  if (auto prepared = open_cache(folder)) return *std::move(prepared);
  throw Failure("cannot read the prepared data in {}. Remove it, or set dataset_prepared_path.", text_of(folder));
}

}  // namespace ballast
