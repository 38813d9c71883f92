// The command lines of `ballast eval` and `ballast generate`. Both calls are collective.
#pragma once

#include "trainer/comm/world.h"

namespace ballast {

ExitStatus run_eval(const World& world, const std::vector<std::string>& words);
ExitStatus run_generate(const World& world, const std::vector<std::string>& words);

}  // namespace ballast
