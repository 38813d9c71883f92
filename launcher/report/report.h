#pragma once

#include "io/error.h"
#include "launcher/common/command_line.h"

namespace ballast {

// `ballast report`: a page with no script, and nothing to fetch.
ExitStatus report(const Arguments& arguments);

}  // namespace ballast
