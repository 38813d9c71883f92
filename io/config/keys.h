#pragma once

#include <string>
#include <vector>

#include "io/config/binding.h"
#include "io/config/config.h"

// The one table of the config's keys. The parser, to_yaml, result_settings and the tables in docs/config.md all work
// from it.
namespace ballast::config {

enum class Adapter { lora, qlora };
enum class Strategy { no, steps, epoch };

// The three keys that say how often to evaluate, or to save.
struct IntervalKeys {
  std::optional<double> steps;
  std::optional<int64_t> per_epoch;
  std::optional<Strategy> strategy;
};

// The keys `fsdp` and `fsdp_config`, which are written for PyTorch's FSDP, and which Ballast translates.
struct FsdpKeys {
  enum class Strategy { full, hybrid, partial, offload, auto_wrap };  // the last two are only for `fsdp`

  std::vector<Strategy> options;
  std::optional<Strategy> strategy;
  std::optional<bool> offload;
  std::optional<bool> activation_checkpointing;
};

// A config as its keys state it, before the rules that span several keys are applied. A key that maps straight to a
// member of Config is held in `config`. The others wait here for resolve(), in reading.h.
struct Draft {
  Config config;
  std::optional<Adapter> adapter;
  bool load_in_4bit = false;
  bool load_in_8bit = false;
  std::optional<bool> quantize_moe_experts;
  LoraConfig lora;
  std::optional<int64_t> lora_rank;
  std::optional<double> lora_alpha;
  double warmup_share = 0;  // warmup_steps, if it is below 1
  Auto<bool> bf16;
  bool fp16 = false;
  std::optional<bool> bfloat16;
  std::optional<bool> float16;
  std::optional<bool> float32;
  IntervalKeys evaluation;
  IntervalKeys saving;
  std::optional<Value> deepspeed;
  FsdpKeys fsdp;
  std::optional<int64_t> dp_shard_size, dp_replicate_size;
  std::optional<double> orpo_alpha, rpo_alpha;
  bool dpo_norm_loss = false;
};

// What Ballast does with a key.
enum class Role {
  result,     // honoured, and a resumed run must keep its value
  honoured,   // honoured, and either it may change on a resume, or the trainer checks it
  no_effect,  // accepted, and named in one notice
  refused,    // an error, unless its value asks for nothing, as `false` does
};

struct Key {
  // Dotted names, separated by spaces. An honoured key's names are spellings of one setting. Other keys' names may end
  // in *, which matches any ending.
  std::string_view names;
  Role role = Role::honoured;
  Binding binding;
  std::string_view note;  // its meaning; why it has no effect; or what to use instead

  // These two are only for a key that holds a list of mappings. `item_keys` gives the keys of one item, and creates the
  // item if it is missing.
  std::function<std::vector<Key>(size_t index)> item_keys;
  size_t item_count = 0;

  std::string_view name() const { return names.substr(0, names.find(' ')); }
  bool is_honoured() const { return role == Role::result || role == Role::honoured; }
};

using Keys = std::vector<Key>;

inline void add(Keys& keys, std::string_view names, Role role, Binding binding, std::string_view note) {
  keys.push_back({names, role, std::move(binding), note});
}

template <typename Item>
void add_list(Keys& keys, std::string_view name, std::vector<Item>& items, Keys (*keys_of)(Item&),
              std::string_view note) {
  const auto item_keys = [&items, keys_of](size_t index) {
    if (index >= items.size()) items.resize(index + 1);
    return keys_of(items[index]);
  };
  Item example;
  const std::string form = "list of items like `- " + std::string(keys_of(example).front().name()) + ": ...`";
  keys.push_back({name, Role::honoured, {.form = form}, note, item_keys, items.size()});
}

// All the keys. Their bindings refer to `draft`, which must outlive them.
std::vector<Key> key_table(Draft& draft);

// add_other_keys adds the keys that have no effect or are refused: those of the top level, of a data set, or of a
// DeepSpeed config.
enum class Scope { top, dataset, deepspeed };
void add_other_keys(std::vector<Key>& keys, Scope scope);

// Reads and writes the values of the keys under `offload`, such as cpu:12+nvme:40.
Codec<Offload> offload_places();

void add_adapter_keys(Keys& keys, Draft& draft);
void add_data_keys(Keys& keys, Draft& draft);
void add_optimizer_keys(Keys& keys, Draft& draft);
void add_preference_keys(Keys& keys, Draft& draft);

// Its first keys continue the section `cluster`, so call it straight after adding that section's other keys.
void add_launch_keys(std::vector<Key>& keys, LaunchConfig& launch);

}  // namespace ballast::config
