// Finds and opens the model that `ballast eval` or `ballast generate` is given, whatever kind of path names it.
#pragma once

#include <memory>
#include <mutex>
#include <set>

#include "checkpoint/base_model.h"
#include "checkpoint/claim.h"
#include "io/json.h"
#include "trainer/comm/world.h"
#include "trainer/shard/initial_weights.h"

namespace ballast {

struct ModelChoice {
  fs::path path;           // a run, a checkpoint, an adapter's or a model's folder, or a config
  bool is_base = false;    // the base model is wanted in place of what was trained from it
  std::string base_model;  // if it has moved
  Auto<DeviceKind> device;
  bool reference_fallback = false;
  std::vector<std::string> overrides;  // of the settings, as `--set` gives them
};

class TrainedModel {
 public:
  // Collective. The first rank chooses the checkpoint of a run, and downloads what is missing.
  static std::unique_ptr<TrainedModel> open(const World& world, ModelChoice choice);

  explicit TrainedModel(const ModelChoice& choice);

  // The settings that the model was trained with, as far as they are known, but for those of the machines.
  const Config& config() const { return config_; }
  // The folder with the config.json, tokenizer and chat template that the model was trained with.
  const fs::path& files() const { return files_; }
  // The settings of the data for use with `files`, whose tokenizer already has any added tokens.
  DataConfig data() const;
  const std::string& data_fingerprint() const { return data_fingerprint_; }  // of the run; empty if it is unknown
  // Returns a hash that differs between different models. It reads all of an adapter's weights.
  std::string identity() const;

  // A job that runs the model forward on `rows` rows of `sequence_len` tokens at a time, over all the ranks.
  Job job(int64_t sequence_len, int64_t rows, const Hardware& hardware, Inference inference);

  // A WeightSource for the last job.
  void read(const Job& job, const Tensor& tensor, int64_t first, std::span<float> into);

 private:
  void open_checkpoint(const ModelChoice& choice);
  void open_result(const ModelChoice& choice);
  void open_config(const ModelChoice& choice);
  void adopt(Config stored, const ModelChoice& choice);
  void locate_base(const ModelChoice& choice, const Json& origin);
  void write_files(ModelFiles own);

  Config config_;
  ModelSources sources_;  // the model's is empty if a checkpoint has all the weights
  fs::path files_;
  std::string data_fingerprint_;
  std::string origin_;  // names the run and the step, or else the folder
  bool is_base_;
  std::optional<TemporaryFolder> scratch_;
  std::optional<InitialWeights> weights_;  // of the sources
  // For a checkpoint.
  std::optional<checkpoint::ReadingMark> mark_;
  std::optional<checkpoint::Reader> reader_;
  std::optional<checkpoint::TrainedFiles> trained_files_;
  std::set<std::string> trained_;  // the tensors that are read from it
  std::mutex reading_;             // HDF5 serves one thread at a time
};

}  // namespace ballast
