#include "io/hub/cache.h"

#include <algorithm>

#include "io/error.h"

namespace ballast::hub {

bool is_hex(std::string_view text, size_t length) {
  return text.size() == length && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_safe_name(std::string_view name) {
  if (std::ranges::any_of(name, [](unsigned char c) { return c < ' ' || c == '\\'; })) return false;
  const std::string enclosed = fmt::format("/{}/", name);
  return std::ranges::none_of(std::initializer_list<std::string_view>{"//", "/./", "/../"},
                              [&](std::string_view part) { return enclosed.find(part) != std::string::npos; });
}

RepositoryCache::RepositoryCache(const fs::path& root, const std::string& repository, Kind kind) {
  std::string name = (kind == Kind::model ? "models--" : "datasets--") + repository;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

std::optional<std::string> RepositoryCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const fs::path path = folder_ / "refs" / revision;
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return std::nullopt;
  std::string commit = read_text(path, 4096);
  commit.erase(commit.find_last_not_of(" \r\n") + 1);
  if (!is_commit(commit)) return std::nullopt;
  return commit;
}

void RepositoryCache::set_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;  // so that a cache that is up to date may be read-only
  const fs::path path = folder_ / "refs" / revision;
  make_folders(path.parent_path());
  write_atomically(path, commit);
}

void RepositoryCache::link(const std::string& commit, const std::string& file, const fs::path& blob) const {
  const fs::path path = snapshot(commit) / file;
  make_folders(path.parent_path());
  const fs::path temporary = temporary_sibling(path);
  std::error_code error;
  fs::create_symlink(blob.lexically_relative(path.parent_path()), temporary, error);
  if (error) fs::copy_file(blob, temporary, error);  // some file systems have no links
  if (!error) fs::rename(temporary, path, error);
  if (!error) return;
  const std::string reason = error.message();
  fs::remove(temporary, error);
  throw Failure("cannot write {}: {}. Check the folder's permissions and free space.", text_of(path), reason);
}

}  // namespace ballast::hub
