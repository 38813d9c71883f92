#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "io/hub/cache.h"
#include "io/hub/http.h"

namespace ballast::hub {

struct RemoteFile {
  std::string name;  // for messages
  Request request;
  std::optional<int64_t> size;
  std::string id;  // the hub's hash of the contents; or, where it gives none, a hash of the commit and the name
  bool id_is_sha256;
};

// The cache's blob with the file's contents, which is downloaded and checked unless it is there. Goes on from where an
// earlier download stopped. Safe beside other processes that do the same, with or without working file locks.
fs::path download(Connection& connection, const RepositoryCache& cache, const RemoteFile& remote);

}  // namespace ballast::hub
