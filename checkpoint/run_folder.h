#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"

namespace ballast::checkpoint {

// The committed checkpoints in a run's folder, highest step first. None if the folder doesn't exist.
std::vector<fs::path> list_checkpoints(const fs::path& run_folder);

// What a user means by a path: that checkpoint, or those of that run's folder. Throws InputError if it is neither.
std::vector<fs::path> checkpoints_at(const fs::path& path);

// Throws InputError if the folder holds another tool's checkpoints or, unless `fresh` will move them aside, those of
// two runs or of a newer format. Changes nothing.
void check_run_folder(const fs::path& run_folder, bool fresh);

// What a checkpoint carries so that a copy of its folder is complete.
struct Attachments {
  std::string config_yaml;
  fs::path model_folder;                           // its config, tokenizer and chat template are copied
  std::map<std::string, std::string> model_files;  // by name, in place of the folder's: the template that was trained
};

// How long to wait for a shared file system.
struct Patience {
  double silent_writer_seconds = 6;  // until a writer on another host, which renews its lease each second, is dead
  double silent_reader_seconds = 60;
  double late_shard_seconds = 60;
};

class Claim;

// The right to commit and delete in a run's folder. One rank of one launch holds it.
class RunFolder {
 public:
  // Creates the folder if need be, and claims it. Throws InputError if a live job holds it. With `fresh`, first moves
  // an earlier run aside, into previous-run-N. It calls check_run_folder before it changes anything.
  RunFolder(fs::path path, bool fresh, Patience patience = {});
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  // A new temporary folder, in which the ranks write their shards.
  fs::path begin_save(int64_t step);

  // Checks that the receipts cover every array of every tensor exactly once, writes the manifest, and renames the
  // folder to checkpoint-STEP, which it returns. A requested save of an adapter also gets adapter/.
  // Empty receipts are skipped. Throws Failure, and replaces nothing, if that step already has a checkpoint.
  fs::path commit(const fs::path& staging, const Manifest& manifest, std::span<const std::string> receipts,
                  const Attachments& attachments);

  void abandon(const fs::path& staging);

  // Keeps `limit` requested saves and two recovery saves, and always the newest and the best by evaluation loss.
  // A `limit` of 0 keeps all requested saves. One that is damaged or being read stays too.
  void prune(int64_t limit);

  // Renames a checkpoint that can't be resumed from, so that its step can be saved again. Deletes nothing.
  void set_aside(const fs::path& damaged);

  // Consolidates a checkpoint into final/, in place of the one that a shorter run left.
  void write_final(const fs::path& checkpoint);

 private:
  void move_run_aside();

  fs::path path_;
  Patience patience_;
  std::unique_ptr<Claim> claim_;
  std::string run_id_;  // of the checkpoints in the folder; empty while there are none
  fs::path last_commit_;
};

}  // namespace ballast::checkpoint
