#include "trainer/plan/calibration.h"

#include <nlohmann/json.hpp>

#include "io/error.h"
#include "io/json.h"

namespace ballast {
namespace {

constexpr double large_product_share = 0.7;  // of the peak, which is what the estimate starts from

struct Rate {
  const char* key;
  double MeasuredRates::* measured;
  double Processor::* assumed;
  double share;
};

constexpr auto all_rates = std::to_array<Rate>({
    {"half_flops", &MeasuredRates::half_flops, &Processor::half_flops, large_product_share},
    {"fp32_flops", &MeasuredRates::fp32_flops, &Processor::fp32_flops, large_product_share},
    {"memory_rate", &MeasuredRates::memory_rate, &Processor::memory_rate, 1},
    {"host_link_rate", &MeasuredRates::host_link_rate, &Processor::host_link_rate, 1},
    {"peer_link_rate", &MeasuredRates::peer_link_rate, &Processor::peer_link_rate, 1},
    {"network_rate", &MeasuredRates::network_rate, &Processor::network_rate, 1},
});

Json read_file_of_rates() {
  const fs::path path = calibration_file();
  std::error_code unreadable;
  if (cache_folder().empty() || !fs::exists(path, unreadable)) return Json::object();
  Json processors = read_json_object(path);
  for (const auto& [name, rates] : processors.items()) {
    const auto is_rate = [](const Json& rate) { return rate.is_number() && rate >= 1 && rate <= 1e20; };
    if (!rates.is_object() || !std::ranges::all_of(rates, is_rate))
      throw InputError("{}: {} holds something that isn't a rate. Delete the file, and run `ballast doctor` again.",
                       text_of(path), name);
  }
  return processors;
}

}  // namespace

fs::path calibration_file() { return cache_folder() / "rates.json"; }

std::string read_calibration() {
  const Json processors = read_file_of_rates();
  return processors.empty() ? "" : processors.dump();
}

void apply_calibration(const std::string& text, Hardware& hardware) {
  if (text.empty()) return;
  const Json processors = Json::parse(text);
  for (RankHardware& rank : hardware.ranks) {
    const auto measured = processors.find(rank.processor->name);
    if (measured == processors.end()) continue;
    Processor processor = *rank.processor;
    for (const Rate& rate : all_rates)
      if (measured->contains(rate.key)) processor.*rate.assumed = measured->at(rate.key).get<double>() / rate.share;
    rank.processor = interned(processor);
    hardware.calibrated = true;
  }
}

void record_calibration(const std::string& processor, const MeasuredRates& rates) {
  Json processors = read_file_of_rates();
  for (const Rate& rate : all_rates)
    if (rates.*rate.measured > 0) processors[processor][rate.key] = rates.*rate.measured;
  if (cache_folder().empty())
    throw InputError("there is no place for the rates, because HOME isn't set. Set XDG_CACHE_HOME.");
  make_folders(cache_folder());
  write_atomically(calibration_file(), processors.dump(2) + "\n");
}

}  // namespace ballast
