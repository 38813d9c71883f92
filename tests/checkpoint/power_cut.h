#pragma once

#include <sys/stat.h>

#include <fstream>
#include <map>
#include <utility>

#include "checkpoint/format.h"

namespace ballast::checkpoint::toy {

// Remembers what has been synced below a folder, and so what a power cut may leave of it.
class SyncedTree {
 public:
  // What reached the disk without a sync. A file system may write any folder early, and no file's data.
  struct Luck {
    bool data;
    bool upper_names;  // in the root and the folders directly in it
    bool lower_names;
  };

  explicit SyncedTree(const fs::path& root) : root_(&node_of(root)) {}

  void note_sync(const fs::path& path) {
    Node& node = node_of(path);
    if (!node.is_folder) {
      node.synced_data = data_in(node);
      return;
    }
    // A rename is atomic: once it is safe that a name has gone, it is safe where it went.
    for (const auto& [name, child] : std::exchange(node.synced_names, names_in(node))) {
      std::error_code deleted;
      const fs::path now = fs::canonical(child->path(), deleted);
      if (!deleted) node_of(now.parent_path()).synced_names[now.filename()] = child;
    }
  }

  void write_remains(const fs::path& destination, Luck luck) { write(*root_, destination, luck, 0); }

 private:
  struct Node;
  using Names = std::map<std::string, Node*>;

  struct Node {
    std::shared_ptr<FILE> handle;  // follows renames, outlives a deletion, and keeps the inode's number from reuse
    bool is_folder = false;
    Names synced_names;
    std::string synced_data;

    fs::path path() const { return fmt::format("/proc/self/fd/{}", fileno(handle.get())); }
  };

  Node& node_of(const fs::path& path) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) throw std::logic_error("no " + path.string());
    Node& node = nodes_[status.st_ino];
    if (!node.handle) node = {{fopen(path.c_str(), "re"), fclose}, S_ISDIR(status.st_mode)};
    return node;
  }

  Names names_in(const Node& folder) {
    Names names;
    std::error_code deleted;
    for (const auto& entry : fs::directory_iterator(folder.path(), deleted))
      names[entry.path().filename()] = &node_of(entry.path());
    return names;
  }

  static std::string data_in(const Node& file) { return read_bytes(file.path()); }

  void write(const Node& node, const fs::path& path, Luck luck, int depth) {
    if (!node.is_folder) {
      std::ofstream(path) << (luck.data ? data_in(node) : node.synced_data);
      return;
    }
    fs::create_directory(path);
    const bool is_current = depth < 2 ? luck.upper_names : luck.lower_names;
    for (const auto& [name, child] : is_current ? names_in(node) : node.synced_names)
      if (name != "lease") write(*child, path / name, luck, depth + 1);  // its holder, this test, would still be alive
  }

  std::map<ino_t, Node> nodes_;
  Node* root_;
};

}  // namespace ballast::checkpoint::toy
