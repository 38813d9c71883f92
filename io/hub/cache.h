#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "io/files.h"

namespace ballast::hub {

bool is_hex(std::string_view text, size_t length);
inline bool is_commit(std::string_view text) { return is_hex(text, 40); }

// Whether a file's or a revision's name stays below the folder that it is appended to.
bool is_safe_name(std::string_view name);

enum class Kind { model, dataset };

// One repository in huggingface_hub's cache, where a data set has `datasets` in place of `models`:
//   models--OWNER--NAME/blobs/ID               contents, named by the hub's hash of them
//   models--OWNER--NAME/snapshots/COMMIT/FILE  a relative link to a blob
//   models--OWNER--NAME/refs/REVISION          the commit of a branch or a tag
//   models--OWNER--NAME/listings/COMMIT        Ballast's own: the names of all the commit's files, fetched or not
// Everything appears by an atomic rename, so readers and writers need no lock.
class RepositoryCache {
 public:
  RepositoryCache(const fs::path& root, const std::string& repository, Kind kind = Kind::model);

  fs::path blobs() const { return folder_ / "blobs"; }
  fs::path lock_file(const std::string& blob) const { return locks_ / (blob + ".lock"); }
  fs::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  fs::path listing(const std::string& commit) const { return folder_ / "listings" / commit; }
  std::optional<std::string> commit_of(const std::string& revision) const;

  void set_commit(const std::string& revision, const std::string& commit) const;
  void link(const std::string& commit, const std::string& file, const fs::path& blob) const;

 private:
  fs::path folder_;
  fs::path locks_;
};

}  // namespace ballast::hub
