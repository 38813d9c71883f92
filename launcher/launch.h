#pragma once

#include "io/error.h"
#include "launcher/common/command_line.h"

namespace ballast {

ExitStatus launch(const Arguments& arguments);

// `ballast train` replaces this process with the rank program. If it was started with no launcher on a machine with
// several GPUs, it launches a rank for each instead.
ExitStatus train(const std::vector<std::string>& words);

// Replaces this process with ballast-rank, for `train`, `eval`, `generate` and `doctor`. That program reads its own
// options, so that a mistake in them is shown once and not by every rank.
[[noreturn]] void become_rank_program(const std::string& command, const std::vector<std::string>& words);

}  // namespace ballast
