#pragma once

#include "io/error.h"
#include "launcher/common/command_line.h"

namespace ballast {

ExitStatus launch(const Arguments& arguments);

// `ballast train` becomes the rank program. Started bare beside several GPUs, it launches a rank for each.
ExitStatus train(const std::vector<std::string>& words);

// For `train` and `doctor`. The rank program reads its own options, so that a mistake in them is shown once and not by
// every rank.
[[noreturn]] void become_rank_program(const std::string& command, const std::vector<std::string>& words);

}  // namespace ballast
