#pragma once

#include <optional>
#include <string>

#include "checkpoint/reader.h"
#include "io/leftovers.h"
#include "trainer/model/architecture.h"
#include "trainer/model/model_files.h"

// What a checkpoint knows of the model that its run started from, and whether a folder still holds that model.
namespace ballast::checkpoint {

// The key of `model_config_hash` in RunInfo::settings. A resumed run compares that hash with the one that an earlier
// release saved, so the hash can't be made to cover more. `changes_in_base` checks the rest of the config.
inline const std::string model_config_setting = "the model's config.json";
std::string model_config_hash(const Architecture& model);

// The model in a folder, with the run's `model_config`.
Architecture architecture_in(const fs::path& folder, const RunInfo& run);

// Returns a line for each way in which the config or the weights in `folder` differ from those that the checkpoint was
// trained on. `now` has the fingerprint and checksums of that folder.
std::vector<std::string> changes_in_base(const Reader& reader, const fs::path& folder, const RunInfo& now);

// The folder of the weights that the run started from: `given`, or else where it found them. Refuses another model.
fs::path find_base_model(const Reader& reader, const std::string& given);

// Returns the files in the checkpoint's model/ folder. Throws Damage if one has changed since it was saved.
ModelFiles saved_model_files(const Reader& reader);

// Release 0.1.0 copied the base model's files at each save, so it saved none, or edited ones, once the user had renamed
// or edited them. Returns a message if that can be seen in this checkpoint.
std::optional<std::string> flaw_in_model_files(const Reader& reader);

// A folder with the config, tokenizer and chat template that the run trained with. It is the checkpoint's model/,
// unless that is flawed or `distrusts_own` is set. Then the files are made again, in a temporary folder, from the base
// model, which is at `given` if that isn't empty.
class TrainedFiles {
 public:
  TrainedFiles(const Reader& reader, const std::string& given, bool distrusts_own = false);

  const fs::path& folder() const { return remade_ ? remade_->path() : own_; }

 private:
  fs::path own_;
  std::optional<TemporaryFolder> remade_;
};

}  // namespace ballast::checkpoint
