#pragma once

#include "io/error.h"
#include "launcher/common/command_line.h"

namespace ballast {

// `ballast report`: writes one HTML page about a run. The page has no script, and fetches nothing.
ExitStatus report(const Arguments& arguments);

}  // namespace ballast
