#pragma once

#include <map>
#include <optional>
#include <string>
#include <thread>

#include "checkpoint/run_folder.h"
#include "io/error.h"
#include "io/progress.h"

// Claims decide which one process may write in a run's folder, and reading marks keep that process from deleting a
// checkpoint that another is reading. They need only an atomic mkdir and rename: no locks, no file times, and no clocks
// that agree.
namespace ballast::checkpoint {

inline const std::string claims_name = ".ballast-claims";
// The supervisor's claims. They follow the same rules, but are apart from the ranks' claims above.
inline const std::string supervisor_claims_name = ".ballast-supervisor";

// The lineage of a holder that keeps its claim only briefly. Others wait for it to leave, and aren't refused.
inline const Lineage brief_visit{"brief-visit"};

// Who holds the folder, as "process 41 on node7". It may take a few seconds to tell that one on another host is dead.
std::optional<std::string> live_holder(const fs::path& run_folder, const std::string& claims,
                                       double patience = Patience().silent_writer_seconds);

// Watches whether the holder of a claim still renews its lease. Unlike `live_holder`, it never waits.
class ClaimWatch {
 public:
  ClaimWatch(const fs::path& run_folder, const std::string& claims) : claims_(run_folder / claims) {}

  // For how long these calls have seen no renewal. Infinite if the claim is released, or its holder is known to be
  // dead.
  double seconds_silent();

 private:
  fs::path claims_;
  std::string lease_;
  Stopwatch silence_;
};

class InUse : public InputError {
 public:
  using InputError::InputError;
};

// Throws InUse if a live job holds the folder, as taking a claim would. Changes nothing.
void require_vacancy(const fs::path& run_folder, const std::string& claims, const Lineage& lineage = {});

// A file that names this process, and changes each second while the object lives.
class Lease {
 public:
  explicit Lease(fs::path path, const Lineage& lineage = {});
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();  // marks the file as released

  const fs::path& path() const { return path_; }
  // Both are false for a file that can't be read.
  bool is_ours() const;
  bool is_anothers() const;

 private:
  std::string line(std::string_view state) const;
  void renew(std::string_view state) const;

  fs::path path_;
  std::string owner_;
  std::string lineage_;
  std::jthread renewer_;
};

// The right to write in a run's folder. Each claim makes the next numbered folder in .ballast-claims, and the highest
// number holds the right. Whatever the holder commits or deletes passes through its folder, which a successor takes
// away. So a holder that was cut off fails even if it loses the claim between a check and a rename.
class Claim {
 public:
  Claim(fs::path run_folder, const Patience& patience, const Lineage& lineage = {},
        const std::string& name = claims_name);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

  void check() const;  // throws Failure if the claim is lost
  // Whether another launch has taken over, or the run's folder was renamed or removed. False if it can't be read.
  bool is_lost() const;
  int64_t generation() const { return generation_; }

  // Returns an unused path in the claim's own folder. Whatever is put there is removed when the claim ends.
  fs::path scratch(std::string_view name);

  void move(const fs::path& from, const fs::path& to) const;

  // Deletes a file or folder of the run, unless it is being read. One that is already gone is no error.
  void remove(const fs::path& path);
  // Renames `from`, which is `entry` or a part of it, unless that entry of the run is being read. Says whether it did.
  bool withdraw(const fs::path& entry, const fs::path& from, const fs::path& to);

 private:
  struct Sighting {
    std::string lease;
    Stopwatch age;
  };

  bool has_successor() const;
  bool is_being_read(const std::string& name);

  fs::path run_folder_;
  Patience patience_;
  int64_t generation_ = 0;
  fs::path folder_;
  std::optional<Lease> lease_;
  int64_t scratch_names_ = 0;
  std::map<fs::path, Sighting> readers_;
};

// While it lives, the run's writer doesn't delete this checkpoint. It does nothing for a checkpoint that was copied out
// of its run's folder, or where it can't write.
class ReadingMark {
 public:
  explicit ReadingMark(const fs::path& checkpoint);
  ReadingMark(const ReadingMark&) = delete;
  ReadingMark& operator=(const ReadingMark&) = delete;
  ~ReadingMark();

 private:
  std::optional<Lease> lease_;
};

}  // namespace ballast::checkpoint
