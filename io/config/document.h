#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"
#include "io/rules.h"

// The YAML of a config, as a tree in which every value remembers where it was written.
namespace ballast::config {

// The sources of a config's values: the file in BALLAST_DEFAULTS, the job's file, and --set. Each overrides those
// before it.
enum class Layer { defaults, file, command_line };

// A file, or the command line, from which values were read.
struct Origin {
  std::string name;  // for messages
  Layer layer = Layer::file;
  fs::path folder;  // where to look for a relative path that isn't in the working folder
  Rules rules = Rules::current;
};

struct Place {
  std::shared_ptr<const Origin> origin;
  int line = 0;  // from 1; 0 is the origin as a whole

  Layer layer() const { return origin->layer; }
  std::string text() const;
};

// Collects what is wrong, so that the user sees all of it at once.
class Problems {
 public:
  void add(const Place& place, std::string message) { found_.emplace_back(place, std::move(message)); }
  bool empty() const { return found_.empty(); }
  void throw_if_any();  // throws one InputError that lists the problems, in the order of the files' lines

 private:
  std::vector<std::pair<Place, std::string>> found_;
};

struct Value {
  enum class Kind { null, scalar, list, mapping };

  Kind kind = Kind::null;
  Place place;
  std::string text;          // of a scalar; it has no type until its key reads it
  std::vector<Value> items;  // of a list or a mapping
  std::string key;           // within a mapping
  bool anchored = false;     // marked with &name, for use elsewhere
  bool is_quoted = false;

  bool is(Kind other) const { return kind == other; }
  Value* find(std::string_view name);
};

// Expands aliases and merge keys. An empty string reads as null. Throws if the text isn't YAML.
Value parse_yaml(std::string_view text, const std::shared_ptr<const Origin>& origin, Problems& problems);

// Reads a YAML file, and returns a mapping. Throws InputError unless the file holds a mapping, or nothing.
Value read_document(const fs::path& path, Layer layer, Problems& problems, Rules rules = Rules::current);

// Lays `above` over `below`. Mappings are merged key by key, and all other values are replaced. A null in `above`
// changes nothing.
void overlay(Value& below, Value above);

// Applies a --set, which has the form "dotted.key=YAML value". A number in the key selects an item of a list, or adds
// one at the list's end. `folder` becomes the value's Origin::folder.
void apply_override(Value& root, std::string_view assignment, const fs::path& folder, Problems& problems);

}  // namespace ballast::config
