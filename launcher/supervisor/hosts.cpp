#include "launcher/supervisor/hosts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <sstream>

#include "io/error.h"
#include "slurm/lists.h"

namespace ballast {
namespace {

constexpr int most_slots = 65536;

// A name goes into ssh's command line, where it mustn't pass for an option or for shell text.
bool is_host_name(std::string_view name) {
  return !name.starts_with('-') && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("-._@").find(static_cast<char>(c)) != std::string_view::npos;
  });
}

int read_slots(std::istream& words, const std::string& place) {
  int slots = 0;
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    const std::string key = word.substr(0, equals);
    const char* end = word.data() + word.size();
    int number = 0;
    const bool is_count = equals != std::string::npos &&
                          std::from_chars(word.data() + equals + 1, end, number).ptr == end && number >= 1 &&
                          number <= most_slots;
    if (!is_count || (key != "slots" && key != "max_slots" && key != "max-slots"))
      throw InputError("{}: can't read {:.40?}. Write each line like `node1 slots=8`, with 1 to {} slots.", place, word,
                       most_slots);
    slots = key == "slots" || slots == 0 ? number : std::min(slots, number);
  }
  return slots;
}

// For each rank of `now`, the rank of `first` that stood in its place. Empty if some rank has none.
std::vector<size_t> former_ranks(const Placement& first, const Placement& now) {
  std::map<std::string, std::pair<int, int>> ranges;
  int start = 0;
  for (const Host& host : first) {
    ranges[host.name] = {start, host.tasks};
    start += host.tasks;
  }
  std::vector<size_t> ranks;
  for (const Host& host : now) {
    const auto [first_rank, count] = ranges[host.name];
    if (host.tasks > count) return {};
    for (int index = 0; index < host.tasks; ++index) ranks.push_back(static_cast<size_t>(first_rank + index));
  }
  return ranks;
}

// Empty if the list doesn't reach.
template <typename T>
std::vector<T> select(const std::vector<T>& list, const std::vector<size_t>& ranks) {
  std::vector<T> selected;
  for (const size_t rank : ranks) {
    if (rank >= list.size()) return {};
    selected.push_back(list[rank]);
  }
  return selected;
}

}  // namespace

int rank_count(const Placement& placement) {
  int ranks = 0;
  for (const Host& host : placement) ranks += host.tasks;
  return ranks;
}

std::vector<std::string> hosts_of_ranks(const Placement& placement) {
  std::vector<std::string> names;
  for (const Host& host : placement) names.insert(names.end(), static_cast<size_t>(host.tasks), host.name);
  return names;
}

bool is_same(const Placement& a, const Placement& b) { return hosts_of_ranks(a) == hosts_of_ranks(b); }

bool spans_jobs(const Placement& placement) {
  return std::ranges::any_of(placement, [](const Host& host) { return !host.other_job.empty(); });
}

std::string describe(const Placement& placement) {
  constexpr size_t most_named = 8;
  const int ranks = rank_count(placement);
  std::string text = fmt::format("{} rank{} on ", ranks, ranks == 1 ? "" : "s");
  if (placement.size() > most_named) return text + fmt::format("{} nodes", placement.size());
  for (const Host& host : placement) text += (&host == placement.data() ? "" : ", ") + host.name;
  return text;
}

std::vector<Host> read_hostfile(const fs::path& path) {
  std::string text = read_text(path, int64_t{8} << 20);
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream lines(text);
  std::vector<Host> hosts;
  std::map<std::string, size_t> places;
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    const std::string place = fmt::format("{}:{}", text_of(path), ++number);
    std::istringstream words(line.substr(0, line.find('#')));
    std::string pattern;
    if (!(words >> pattern)) continue;
    const int slots = read_slots(words, place);
    for (const std::string& name : slurm::expand_hosts(pattern, place)) {
      if (!is_host_name(name))
        throw InputError("{}: {:.60?} isn't a host's name. Write each line like `node1 slots=8`.", place, name);
      const auto [known, is_new] = places.try_emplace(name, hosts.size());
      if (is_new) hosts.push_back({.name = name});
      int& tasks = hosts[known->second].tasks;
      tasks = is_new ? slots : std::max(tasks, 1) + std::max(slots, 1);
      if (tasks > most_slots || hosts.size() > most_slots)
        throw InputError("{}: this is past the limit of {} ranks. Check the file.", place, most_slots);
    }
  }
  if (hosts.empty()) throw InputError("{} names no host. Write each line like `node1 slots=8`.", text_of(path));
  return hosts;
}

Placement place(std::vector<Host> hosts, std::optional<int> ranks) {
  if (!ranks || *ranks >= rank_count(hosts)) return hosts;
  Placement placement = hosts;
  for (Host& host : placement) host.tasks = 0;
  for (size_t turn = 0; *ranks > 0; turn = (turn + 1) % hosts.size()) {
    if (placement[turn].tasks == hosts[turn].tasks) continue;
    ++placement[turn].tasks;
    --*ranks;
  }
  std::erase_if(placement, [](const Host& host) { return host.tasks == 0; });
  return placement;
}

std::string seat_name(size_t group, int64_t index) { return fmt::format("{}.{}", group, index); }

Placement seats_of(const std::vector<NodeGroup>& groups) {
  Placement placement;
  for (size_t group = 0; group < groups.size(); ++group)
    for (int64_t index = 0; index < groups[group].count; ++index)
      placement.push_back({.name = seat_name(group, index), .tasks = static_cast<int>(groups[group].gpus)});
  return placement;
}

std::vector<std::string> lists_for(const Config& config, const Placement& first, const Placement& now) {
  const std::vector<size_t> ranks = former_ranks(first, now);
  std::vector<std::string> settings;
  const auto set = [&]<typename T>(std::string_view key, const std::vector<T>& list, const auto& otherwise) {
    const std::vector<T> selected = select(list, ranks);
    const bool is_usable = std::ranges::any_of(selected, [](const T& entry) { return entry != T(); });
    settings.push_back(is_usable ? fmt::format("{}={}", key, selected) : fmt::format("{}={}", key, otherwise));
  };
  const std::vector<int64_t>& memory = config.hardware.device_memory;
  const std::vector<std::string>& gpus = config.hardware.simulated_gpu;
  if (!config.tuning.batch_shares.empty()) set("batch_shares", config.tuning.batch_shares, "auto");
  if (!config.tuning.state_shares.empty()) set("state_shares", config.tuning.state_shares, "auto");
  if (memory.size() > 1) set("device_memory", memory, std::ranges::min(memory));
  if (gpus.size() > 1) set("simulated_gpu", gpus, gpus.front());
  return settings;
}

}  // namespace ballast
