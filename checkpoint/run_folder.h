#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "trainer/model/model_files.h"

// A run's folder (output_dir): listing its checkpoints, and committing, pruning and moving them.
namespace ballast::checkpoint {

// The file in which a preference run keeps the reference model's scores of the data.
constexpr const char* reference_scores_name = "reference-scores.jsonl";

// N, if the path ends in checkpoint-N.
std::optional<int64_t> step_of(const fs::path& path);

// Whether an entry of a run's folder has a name that a run writes, and so --fresh moves aside.
bool is_run_entry(const fs::path& entry);

// The committed checkpoints in a run's folder, highest step first. None if the folder doesn't exist.
std::vector<fs::path> list_checkpoints(const fs::path& run_folder);

// What a user means by a path: that checkpoint, or those of that run's folder. Throws InputError if it is neither.
std::vector<fs::path> checkpoints_at(const fs::path& path);

// Throws InputError if the folder holds another tool's checkpoints or, unless `fresh` will move them aside, those of
// two runs or of a newer format. Changes nothing.
void check_run_folder(const fs::path& run_folder, bool fresh);

constexpr int64_t recovery_saves_kept = 2;

struct Saved {
  fs::path path;
  int64_t step;
  bool requested;
  std::optional<double> eval_loss;

  bool operator==(const Saved&) const = default;
};

// Empty unless the checkpoint is that run's, and its files are all there.
std::optional<Saved> read_saved(const fs::path& checkpoint, const std::string& run_id,
                                const std::function<void(const Damage&)>& on_damage = {});

// The run's checkpoints whose files are all there, highest step first.
std::vector<Saved> whole_checkpoints(const fs::path& run_folder, const std::string& run_id,
                                     const std::function<void(const Damage&)>& on_damage = {});

// Returns the checkpoint with the lowest evaluation loss, and the earliest if several tie. Null if none was evaluated.
const Saved* best_of(const std::vector<Saved>& saved);

// What a checkpoint carries so that a copy of its folder is complete.
struct Attachments {
  std::string config_yaml;
  ModelFiles model_files;  // as they were when the run started
};

// How long to wait for a shared file system.
struct Patience {
  double silent_writer_seconds = 6;  // a writer on another host that renews no lease for this long is dead
  double silent_reader_seconds = 60;
  double late_shard_seconds = 60;
};

// Says which launch may take a run's folder from which. Of two with the same name, the one with the higher `order`
// takes over at once, even if the other is still alive on a host that was cut off.
struct Lineage {
  std::string name;  // one word; empty for a launch that follows none
  int64_t order = 0;
};

class Claim;
class Pruner;
struct Index;

// The right to commit and delete in a run's folder. One rank of one launch holds it.
class RunFolder {
 public:
  // Creates the folder if need be, and claims it. Throws InputError if a live job holds it. With `fresh`, first moves
  // an earlier run aside, into previous-run-N. It calls check_run_folder before it changes anything.
  RunFolder(fs::path path, bool fresh, Patience patience = {}, const Lineage& lineage = {});
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  // Whether a later launch has taken over, or the folder was renamed or removed. False if it can't be read.
  bool is_lost() const;
  void check_claim() const;  // throws Failure, which says which

  // A new temporary folder, in which the ranks write their shards.
  fs::path begin_save(int64_t step);

  // Checks that the receipts cover every array of every tensor exactly once, writes the manifest, and renames the
  // folder to checkpoint-STEP, which it returns. A requested save of an adapter also gets adapter/.
  // Empty receipts are skipped. Throws Failure, and replaces nothing, if that step already has a checkpoint; but a
  // commit that failed after its rename may be tried again.
  fs::path commit(const fs::path& staging, const Manifest& manifest, std::span<const std::string> receipts,
                  const Attachments& attachments);
  // Commits as above, but with an index that is already built, such as one from the mirror.
  fs::path commit(const fs::path& staging, Index index, const Attachments& attachments);

  void abandon(const fs::path& staging);

  // Keeps `limit` requested saves and `recovery_limit` recovery saves, and always the newest and the best by evaluation
  // loss. A `limit` of 0 keeps all requested saves. One that is damaged or being read stays too, as do
  // those given to `spare`, and all files that Ballast didn't write.
  void prune(int64_t limit, int64_t recovery_limit = recovery_saves_kept);
  void spare(std::vector<fs::path> checkpoints) { spared_ = std::move(checkpoints); }

  // Renames a checkpoint that can't be resumed from, so that its step can be saved again. Deletes nothing.
  void set_aside(const fs::path& damaged);

  // For a run that goes back to `checkpoint`, which may be anywhere: moves final/ and the other checkpoints of that
  // step or later into previous-run-N, with a copy of the metrics.
  void go_back_to(const fs::path& checkpoint, int64_t step);

  // Adds the result of an evaluation to a checkpoint that was saved with `owes_evaluation`. Only the manifest changes,
  // and atomically.
  void record_evaluation(const fs::path& checkpoint, const RunPosition& position);

  // Consolidates a checkpoint into final/, in place of the one that a shorter run left.
  // A partial run's result also needs the base model, which is now at `base_model` if that isn't empty.
  void write_final(const fs::path& checkpoint, const std::string& base_model = "");

 private:
  fs::path finish_commit();
  void move_run_aside();
  void move_namesakes_aside();
  fs::path move_aside(const std::vector<fs::path>& entries);

  fs::path path_;
  Patience patience_;
  std::unique_ptr<Claim> claim_;
  std::unique_ptr<Pruner> pruner_;
  std::vector<fs::path> spared_;
  std::string run_id_;  // of the checkpoints in the folder; empty while there are none
  fs::path last_commit_;
  fs::path unsynced_commit_;  // renamed, and not yet safe from a power cut
};

}  // namespace ballast::checkpoint
