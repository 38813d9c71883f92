#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"

namespace ballast::checkpoint {

// The committed checkpoints in a run's folder, highest step first. None if the folder doesn't exist.
std::vector<fs::path> list_checkpoints(const fs::path& run_folder);

// What a checkpoint carries so that a copy of its folder is complete.
struct Attachments {
  std::string config_yaml;
  fs::path model_folder;  // its config, tokenizer and chat template are copied
};

// The right to commit and delete in a run's folder. One rank of one launch holds it.
class RunFolder {
 public:
  // Creates the folder if need be, and claims it. Throws InputError if a live job holds it. With `fresh`, first moves
  // an earlier run aside.
  RunFolder(fs::path path, bool fresh);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  // A new temporary folder, in which the ranks write their shards.
  fs::path begin_save(int64_t step);

  // Checks that the receipts cover every array of every tensor exactly once, writes the manifest, and renames the
  // folder to checkpoint-STEP, which it returns. A requested save of an adapter also gets adapter/.
  fs::path commit(const fs::path& staging, const Manifest& manifest, std::span<const std::string> receipts,
                  const Attachments& attachments);

  void abandon(const fs::path& staging);

  // Keeps `limit` requested saves and two recovery saves, and always the newest and the best by evaluation loss.
  void prune(int64_t limit);

  // Renames a checkpoint that can't be resumed from, so that its step can be saved again. Deletes nothing.
  void set_aside(const fs::path& damaged);

  // Consolidates a checkpoint into final/, in place of the one that a shorter run left.
  void write_final(const fs::path& checkpoint);
};

}  // namespace ballast::checkpoint
