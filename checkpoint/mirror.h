#pragma once

#include <functional>
#include <optional>

#include "checkpoint/run_folder.h"

// The mirror keeps a run's newest state in its hosts' memory, where it outlives the ranks. On each host, a copy is a
// folder like a checkpoint's, with the shards of that host and of one other. Its manifest is written last.
namespace ballast::checkpoint {

// What one host has of a step.
struct MirrorCopy {
  int64_t step = 0;
  std::vector<std::string> held;
  std::vector<std::string> needed;  // for a whole checkpoint
};

// This host's part of a run's mirror, in /dev/shm. Each launch has its own `id`, so that another launch's copy is never
// taken for its own. A launch that resumes from the mirror keeps the id of the launch before.
class HostMirror {
 public:
  HostMirror(const fs::path& run_folder, std::string id);

  // Makes a folder that only this user can open, after `remove_stale`.
  void open() const;
  static int64_t free_bytes();
  int64_t used_bytes() const;

  fs::path folder_of(int64_t step) const;
  void begin_copy(int64_t step) const;  // makes that folder
  // Where the host's ranks gather the blocks that they need to resume from the mirror. `keep_only` removes it.
  fs::path view_folder() const { return folder_ / "view"; }
  void begin_view() const;
  void keep_only(int64_t step) const;
  void remove() const;
  // Removes the copies of the run's other launches, and the user's mirrors that have been abandoned.
  void remove_stale() const;

  std::vector<std::string> files_of(int64_t step) const;
  std::vector<MirrorCopy> copies() const;
  // Checks these files of a copy, and writes those that are whole into `staging`. Returns their names. It calls `tick`
  // as it gets on.
  std::vector<std::string> rescue(int64_t step, const std::vector<std::string>& files, const fs::path& staging,
                                  const std::function<void()>& tick) const;

 private:
  bool is_private() const;

  fs::path folder_;
  std::string id_;
};

// The record, in the run's folder, of which launch's mirror is current. Only copies with this `id` may be used.
struct MirrorRecord {
  static std::optional<MirrorRecord> read(const fs::path& run_folder);
  void write(const fs::path& run_folder) const;
  static void remove(const fs::path& run_folder);

  // A checkpoint that is rescued from the mirror needs the attachments too. They never change, so they are written to
  // the disk once, before the first record.
  static void write_attachments(const fs::path& run_folder, const Attachments& attachments);
  static Attachments read_attachments(const fs::path& run_folder);

  std::string id;
  int64_t step = 0;                          // of the newest whole copy, or 0
  int64_t saves_kept = recovery_saves_kept;  // how many recovery saves the disk has room for
};

}  // namespace ballast::checkpoint
