#pragma once

#include "checkpoint/mirror.h"
#include "io/activity.h"
#include "io/progress.h"
#include "trainer/saving/checkpoint_writer.h"

namespace ballast {

// Copies the ranks' state into the memory of their own nodes and of the next, for the supervisor to rescue after a
// failure. Training waits for each copy: one that ran beside the next step could lose both steps. Calls are collective.
class MirrorWriter {
 public:
  MirrorWriter(const TrainedState& state, const SaveTarget& target);
  MirrorWriter(const MirrorWriter&) = delete;
  MirrorWriter& operator=(const MirrorWriter&) = delete;
  ~MirrorWriter();  // removes the copies
  // Keeps the destructor from removing the copies, so that the supervisor or the next launch can use them.
  void leave_for_rescue() { host_.reset(); }

  // Whether elastic.mirror_steps, if it is a number, calls for a copy at this step. A copy is also due while the newest
  // is that of the launch before, as only one node may still hold some of its shards.
  bool is_due_by_count(int64_t step) const;

  // Copies the state if that is due, and returns whether it was. No save may be reading the state. If a copy fails,
  // this warns, and the launch goes on without a mirror.
  bool copy_if_due(const checkpoint::Manifest& manifest, bool is_saved);
  bool copy_now(const checkpoint::Manifest& manifest);  // returns whether it made the copy

 private:
  bool is_due(int64_t step, bool is_saved);
  bool has_synced_metrics();
  void open();
  void copy(const checkpoint::Manifest& manifest);
  void pass_on(const fs::path& folder, const std::vector<int64_t>& shard_bytes) const;
  void write_manifests(const fs::path& folder, const checkpoint::Manifest& manifest,
                       const std::vector<std::string>& receipts) const;
  bool leads_node() const { return nodes_[node_].front() == world_.rank(); }
  void on_each_node(const std::function<void()>& work) const;
  void close();

  TrainedState state_;
  const SaveTarget& target_;
  const World& world_;
  const fs::path& run_folder_;
  std::vector<int64_t> planned_;         // for each node; empty if there is to be no mirror
  std::vector<std::vector<int>> nodes_;  // the ranks of each
  int node_;
  bool has_warned_of_disk_ = false;
  bool is_open_ = false;
  std::string id_;
  bool is_inherited_ = !id_.empty();  // the newest copy is that of the launch before
  std::optional<checkpoint::HostMirror> host_;
  int64_t copied_step_ = activity.step;  // or the one that the launch started from
  Stopwatch since_copy_;
  double seconds_between_ = 5;  // at `auto`, until a copy has been timed
};

}  // namespace ballast
