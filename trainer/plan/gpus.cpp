#include "trainer/plan/gpus.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <sstream>
#include <utility>

namespace ballast {
namespace {

constexpr int64_t mebibyte = int64_t{1} << 20;

// "NVIDIA A100-SXM4-80GB" has the words nvidia, a100, sxm4 and 80gb. "RTX 3090" is the one word rtx3090.
std::set<std::string> words_of(std::string_view name) {
  std::set<std::string> words;
  std::string word;
  for (const unsigned char letter : std::string(name) + " ") {
    if (std::isalnum(letter) != 0) {
      word += static_cast<char>(std::tolower(letter));
    } else if (word != "rtx") {
      words.insert(std::exchange(word, {}));
    }
  }
  return words;
}

}  // namespace

const Processor* interned(const Processor& processor) {
  static std::set<Processor> all;
  return &*all.insert(processor).first;
}

// Usable memory is what CUDA reports as the total, which is less than the size in the name. Rates are the makers'.
const std::vector<Processor>& known_gpus() {
  static const std::vector<Processor> gpus{
      {"v100-16gb", 16140 * mebibyte, 70, 125e12, 15.7e12, 900e9, 12e9, 120e9},
      {"v100-32gb", 32490 * mebibyte, 70, 125e12, 15.7e12, 900e9, 12e9, 120e9},
      {"a100-40gb", 40320 * mebibyte, 80, 312e12, 19.5e12, 1555e9, 24e9, 230e9},
      {"a100-80gb", 81030 * mebibyte, 80, 312e12, 19.5e12, 2039e9, 24e9, 230e9},
      {"h100-80gb", 80990 * mebibyte, 90, 989e12, 67e12, 3350e9, 48e9, 360e9},
      {"h200", 143070 * mebibyte, 90, 989e12, 67e12, 4800e9, 48e9, 360e9},
      {"a10", 22500 * mebibyte, 86, 125e12, 31.2e12, 600e9, 24e9, 12e9},
      {"l40s", 45370 * mebibyte, 89, 362e12, 91.6e12, 864e9, 24e9, 12e9},
      {"rtx3090", 24120 * mebibyte, 86, 71e12, 35.6e12, 936e9, 24e9, 8e9},
      {"rtx4090", 24080 * mebibyte, 89, 165e12, 82.6e12, 1008e9, 24e9, 8e9},
      {"rtx5090", 32100 * mebibyte, 120, 209e12, 104.8e12, 1792e9, 48e9, 16e9},
      {"a40", 45400 * mebibyte, 86, 150e12, 37.4e12, 696e9, 24e9, 12e9},
      {"a6000", 48500 * mebibyte, 86, 155e12, 38.7e12, 768e9, 24e9, 12e9},
      {"l4", 22470 * mebibyte, 89, 121e12, 30.3e12, 300e9, 24e9, 12e9},
      {"t4", 14900 * mebibyte, 75, 65e12, 8.1e12, 320e9, 12e9, 6e9},
  };
  return gpus;
}

bool runs_on(std::string_view architectures, int capability) {
  std::istringstream entries{std::string(architectures)};
  for (std::string entry; entries >> entry;) {
    const auto compiled = static_cast<int>(std::lround(10 * std::strtod(entry.c_str(), nullptr)));
    // Machine code runs within its generation. PTX is compiled by the driver for any later one.
    if (compiled == 0 || (compiled <= capability && (compiled / 10 == capability / 10 || entry.ends_with("+PTX"))))
      return true;
  }
  return architectures.empty();
}

const Processor* processor_of(const Gpu& gpu) {
  const std::set<std::string> words = words_of(gpu.name);
  for (const Processor& known : known_gpus()) {
    const bool same_size = std::abs(known.usable_bytes - gpu.total_bytes) < gpu.total_bytes / 10;
    const std::string model = known.name.substr(0, known.name.find('-'));
    if (same_size && (words.contains(model) || words.contains("rtx" + model))) return interned(known);
  }
  Processor other = std::ranges::min(known_gpus(), {}, [&](const Processor& it) {
    return it.capability > gpu.capability ? 1000 + it.capability : gpu.capability - it.capability;
  });
  other.name = gpu.name;
  other.usable_bytes = gpu.total_bytes;
  other.capability = gpu.capability;
  return interned(other);
}

std::vector<std::optional<int>> assign_gpus(const std::vector<std::vector<std::string>>& visible_ids, bool may_share) {
  // A rank that sees few GPUs has the least choice, and so goes first.
  std::vector<size_t> order(visible_ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t rank) { return visible_ids[rank].size(); });
  std::vector<std::optional<int>> chosen(visible_ids.size());
  std::map<std::string, int> users;
  for (const size_t rank : order) {
    const std::vector<std::string>& ids = visible_ids[rank];
    const auto least_used = std::ranges::min_element(ids, {}, [&](const std::string& id) { return users[id]; });
    if (least_used == ids.end() || (users[*least_used] > 0 && !may_share)) continue;
    ++users[*least_used];
    chosen[rank] = static_cast<int>(least_used - ids.begin());
  }
  return chosen;
}

}  // namespace ballast
