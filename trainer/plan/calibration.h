#pragma once

#include <string>

#include "io/files.h"
#include "trainer/plan/hardware.h"

// The rates that `ballast doctor` measured, which the estimate uses in place of the makers' peaks.
namespace ballast {

// Per second, on one rank; on a CPU, per thread. A rate that wasn't measured is 0.
struct MeasuredRates {
  double half_flops = 0;
  double fp32_flops = 0;
  double memory_rate = 0;
  double host_link_rate = 0;
  double peer_link_rate = 0;
  double network_rate = 0;
};

// In the user's cache.
fs::path calibration_file();

// The file's text, checked; empty if there is none. Ranks must plan alike, so one reads it for all.
std::string read_calibration();
void apply_calibration(const std::string& text, Hardware& hardware);

// Keeps the rates of other processors, and those of this one that weren't measured again.
void record_calibration(const std::string& processor, const MeasuredRates& rates);

}  // namespace ballast
