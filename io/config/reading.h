#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "io/config/keys.h"

namespace ballast::config {

// What is learnt while a config is read, besides its values. Keys are dotted, under the table's first name for them.
struct Reading {
  Place file;
  Problems problems;
  std::map<std::string, Place, std::less<>> given;  // with those that are wrong, so that none is also called missing
  std::set<std::string, std::less<>> wrong;
  std::vector<std::string> without_effect;
  std::vector<std::string> done_another_way;  // the keys for kinds of parallelism that Ballast replaces

  bool has(std::string_view key) const { return given.contains(key); }
  const Place& place_of(std::string_view key) const;  // else that of what holds the key
  void refuse(std::string_view key, std::string_view message);
};

// Gives each value in the tree to its key.
void read_keys(const Value& root, const std::vector<Key>& keys, Reading& reading);

// Applies the rules that span several keys.
Config resolve(Draft draft, ConfigUse use, Reading& reading);

void resolve_preference(Draft& draft, Reading& reading);  // those of `rl`, for resolve()

// The keys that resolve() turns into this config.
Draft draft_of(const Config& config);

}  // namespace ballast::config
