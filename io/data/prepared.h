#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/hub/dataset.h"

namespace ballast {

constexpr int32_t untrained_label = -100;
// Nothing predicts a sample's first token, so preference data uses its label as a mark. A pair is stored, held out and
// packed as one sample, and the mark shows where its rejected half starts. In KTO's data it marks a bad answer.
constexpr int32_t rejected_mark = -101;

// A view into the mapped cache, valid while its PreparedData lives. The labels are unshifted, as in transformers.
struct Sample {
  std::span<const int32_t> ids;
  std::span<const int32_t> labels;
  int64_t number = 0;        // among the samples of both splits; the halves of a pair have the same
  int64_t answer_start = 0;  // it is above 0 only where an objective has labelled the prompt too

  bool is_rejected() const { return labels.front() == rejected_mark; }
};

// At most DataConfig::row_tokens tokens: one sample or the two halves of a pair; or several of those if packed.
using Row = std::vector<Sample>;

// The halves of a stored pair, or else the sample itself.
Row halves_of(const Sample& stored);

// Cheap to copy, and thread-safe. Each sample is held to its checksum as it is fetched.
class Split {
 public:
  struct View;

  Split() = default;  // has no samples
  explicit Split(std::shared_ptr<const View> view) : view_(std::move(view)) {}

  int64_t sample_count() const;
  Sample sample(int64_t index) const;  // in file order, and as it is stored
  int64_t index_of(const Sample& sample) const;
  int64_t row_count() const;
  Row row(int64_t index) const;
  int64_t token_count() const;
  // The same rows, with only the samples whose numbers are from `first` up to `end`. Rows that have none are left out.
  Split only(int64_t first, int64_t end) const;

 private:
  std::shared_ptr<const View> view_;
};

// By path, a hash of each file's contents.
using FileChecksums = std::map<std::string, std::string>;

// One of `test_datasets`, or the samples that val_set_size holds out.
struct EvaluationSet {
  std::string name;
  Split data;  // has no rows if all its samples were dropped
};

// A short name for each data set, such as `math` for data/math.jsonl. No two are the same.
std::vector<std::string> short_names(std::span<const DatasetConfig> datasets);

struct PreparedData {
  Split train;
  Split validation;         // may have no rows
  std::string fingerprint;  // of the tokens, labels and rows themselves, wherever the files are
  std::string report;   // a few lines for the user: samples kept, dropped and why, tokens trained, how full rows are
  FileChecksums files;  // that the records were read from
  std::vector<EvaluationSet> sets;  // which together are `validation`
};

// Tokenises, labels, splits and packs the config's data, or maps the cached result of doing so. Several processes may
// call it at once. Every kept sample has a trained label after its first token, and ids below `vocab_size`.
// Those that follow another's call pass Lookup::cached, which spares them the network and a reading of all tokens.
PreparedData prepare_data(const Config& config, const fs::path& model_folder, int64_t vocab_size,
                          hub::Lookup lookup = hub::Lookup::latest);

// Whether prepare_data reads the model's tokenizer.
bool needs_tokenizer(const DataConfig& data);

}  // namespace ballast
