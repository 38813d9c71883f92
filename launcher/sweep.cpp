#include "launcher/sweep.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/run_folder.h"
#include "io/config/document.h"
#include "io/error.h"
#include "io/hash.h"
#include "io/json.h"
#include "io/run/run_state.h"

namespace ballast {
namespace {

using config::Value;

constexpr size_t most_runs = 256;
constexpr size_t longest_name = 120;

Words names_in(const fs::path& folder) {
  Words names;
  std::ifstream lines(sweep_list_in(folder));
  for (std::string name; std::getline(lines, name);) names.push_back(name);
  return names;
}

Value parsed(std::string_view yaml, const std::string& origin) {
  config::Problems problems;
  Value value = config::parse_yaml(
      yaml, std::make_shared<const config::Origin>(config::Origin{origin, config::Layer::command_line}), problems);
  problems.throw_if_any();
  return value;
}

std::string on_one_line(const Value& value) {
  const auto quoted = [](const std::string& text) {
    return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  if (value.is(Value::Kind::null)) return "null";
  if (value.is(Value::Kind::scalar)) return value.is_quoted ? quoted(value.text) : value.text;
  const bool is_list = value.is(Value::Kind::list);
  Words items;
  for (const Value& item : value.items) items.push_back((is_list ? "" : quoted(item.key) + ": ") + on_one_line(item));
  return is_list ? fmt::format("[{}]", fmt::join(items, ", ")) : fmt::format("{{{}}}", fmt::join(items, ", "));
}

void flatten(const Value& value, const std::string& key, std::map<std::string, std::string>& settings) {
  const bool is_mapping = value.is(Value::Kind::mapping);
  if (!is_mapping && std::ranges::none_of(value.items, [](const Value& it) { return it.is(Value::Kind::mapping); })) {
    settings[key] = on_one_line(value);
    return;
  }
  for (size_t at = 0; at < value.items.size(); ++at)
    flatten(value.items[at], (key.empty() ? "" : key + ".") + (is_mapping ? value.items[at].key : std::to_string(at)),
            settings);
}

// The values of each key, in the order of the keys, so that the order of the options doesn't change the runs' names.
std::map<std::string, Words> read_axes(const Words& axes, const Words& fixed) {
  std::map<std::string, Words> values;
  for (const std::string& axis : axes) {
    const std::string key = axis.substr(0, axis.find('='));
    const Value list = key.size() < axis.size() ? parsed(axis.substr(key.size() + 1), "--sweep " + key) : Value();
    if (!list.is(Value::Kind::list) || list.items.empty())
      throw InputError("--sweep {:.80} gives no list of values. Write it like --sweep 'learning_rate=[1e-4, 3e-4]'.",
                       axis);
    if (key == "output_dir") throw InputError("--sweep can't vary output_dir: each run gets a folder under it.");
    if (key == "cluster" || key == "cluster.env" || key.starts_with("cluster.env.HF_") ||
        key.starts_with("cluster.env.XDG_"))
      throw InputError("--sweep can't vary {}, as the runs share their caches. Name one other setting within it.", key);
    if (values.contains(key) || std::ranges::any_of(fixed, [&](auto& it) { return it.starts_with(key + "="); }))
      throw InputError("--sweep: {} is also given by another --sweep or --set. Give it once.", key);
    std::ranges::transform(list.items, std::back_inserter(values[key]), on_one_line);
    if (std::set(values[key].begin(), values[key].end()).size() < list.items.size())
      throw InputError("--sweep: the list for {} has a value twice. Remove one.", key);
  }
  return values;
}

// A name that had to be changed or cut ends with a checksum, which keeps it apart from the others.
std::string folder_name(const Words& overrides) {
  const std::string whole = fmt::format("{}", fmt::join(overrides, ","));
  std::string name = whole.substr(0, longest_name);
  std::ranges::replace_if(
      name,
      [](unsigned char it) {
        return std::isalnum(it) == 0 && std::string_view("=,.+-").find(static_cast<char>(it)) == std::string_view::npos;
      },
      '_');
  return name == whole ? name : fmt::format("{}-{:08x}", name, checksum(whole) >> 32U);
}

}  // namespace

std::vector<Variant> variants_of(const Words& axes, const Words& fixed) {
  std::vector<Variant> variants(1);
  for (const auto& [key, values] : read_axes(axes, fixed)) {
    if (variants.size() * values.size() > most_runs)
      throw InputError("--sweep gives more than the limit of {} runs. Give fewer values.", most_runs);
    for (const Variant& earlier : std::exchange(variants, {}))
      for (const std::string& value : values)
        variants.push_back({.overrides = earlier.overrides + Words{fmt::format("{}={}", key, value)}});
  }
  for (Variant& variant : variants) variant.name = folder_name(variant.overrides);
  return variants;
}

bool holds_run(const fs::path& folder) {
  std::error_code absent;
  return fs::exists(launch_folder(folder), absent) || fs::exists(folder / "metrics.jsonl", absent) ||
         !checkpoint::list_checkpoints(folder).empty();
}

void add_to_sweep(const fs::path& folder, const std::string& name) {
  const Words names = names_in(folder);
  if (std::ranges::count(names, name) > 0) return;
  make_folders(folder);
  write_atomically(sweep_list_in(folder), fmt::format("{}\n", fmt::join(names + Words{name}, "\n")));
}

std::vector<fs::path> runs_at(const Words& paths) {
  std::vector<fs::path> runs;
  for (const fs::path path : paths) {
    const size_t earlier = runs.size();
    if (holds_run(path) && !is_sweep(path)) runs.push_back(path);
    for (const std::string& name : names_in(path))
      if (holds_run(path / name)) runs.push_back(path / name);
    if (std::error_code absent; runs.size() == earlier)
      throw InputError("{} {}. Give the output_dir of a run.", text_of(path),
                       fs::exists(path, absent) ? "holds no run" : "doesn't exist");
  }
  return runs;
}

std::map<std::string, std::string> settings_in(std::string_view yaml, const fs::path& origin) {
  std::map<std::string, std::string> settings;
  flatten(parsed(yaml, text_of(origin)), "", settings);
  return settings;
}

std::map<std::string, std::string> settings_of_run(const fs::path& folder) {
  const fs::path file = folder / "config.resolved.yaml";
  if (!fs::exists(file)) return {};
  return settings_in(read_text(file), file);
}

}  // namespace ballast
