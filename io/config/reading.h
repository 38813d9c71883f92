#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "io/config/keys.h"

namespace ballast::config {

// What is learnt while a config is read, besides its values. Keys here are dotted, and a key with several spellings
// goes by its first one in the table of keys.
struct Reading {
  Place file;  // the config as a whole
  Problems problems;
  std::map<std::string, Place, std::less<>> given;  // includes the wrong keys, so that none is also called missing
  std::set<std::string, std::less<>> wrong;         // the keys that were misspelt, or whose values were rejected
  std::vector<std::string> without_effect;          // the settings to name in the notice
  std::vector<std::string> done_another_way;        // the keys for kinds of parallelism that Ballast replaces

  bool has(std::string_view key) const { return given.contains(key); }
  const Place& place_of(std::string_view key) const;            // falls back to the enclosing key, and then to `file`
  void refuse(std::string_view key, std::string_view message);  // adds to `problems`, and doesn't throw
};

// Reads each value in the tree through its key's binding. Unknown keys and bad values become `reading`'s problems.
void read_keys(const Value& root, const std::vector<Key>& keys, Reading& reading);

// Turns a draft into a config, by applying the rules that span several keys.
Config resolve(Draft draft, ConfigUse use, Reading& reading);

void resolve_preference(Draft& draft, Reading& reading);  // the part of resolve() for `rl`

// The reverse of resolve(): a draft that resolves to this config.
Draft draft_of(const Config& config);

}  // namespace ballast::config
