#pragma once

#include <string>

#include "io/files.h"
#include "trainer/plan/hardware.h"

// Keeps the rates that `ballast doctor` measured. The estimate of a step's time uses them in place of the peak rates
// that the makers give.
namespace ballast {

// FLOPs or bytes a second, for one rank on a GPU or for one thread on a CPU. A rate that wasn't measured is 0.
struct MeasuredRates {
  double half_flops = 0;
  double fp32_flops = 0;
  double memory_rate = 0;
  double host_link_rate = 0;
  double peer_link_rate = 0;
  double network_rate = 0;
};

// The file that holds the rates, in the user's cache folder.
fs::path calibration_file();

// Returns the file's rates as text, or an empty string if there are none. Throws InputError if the file is damaged. All
// ranks must make the same plan, so one rank reads the file for all.
std::string read_calibration();
// Gives each rank's processor the rates that `text`, from read_calibration, has under that processor's name.
void apply_calibration(const std::string& text, Hardware& hardware);

// Writes the rates into the file. The file keeps other processors' rates, and any of this processor's that are 0 in
// `rates`.
void record_calibration(const std::string& processor, const MeasuredRates& rates);

}  // namespace ballast
