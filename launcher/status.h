#pragma once

#include "io/error.h"
#include "launcher/common/command_line.h"

// Both work from any host that sees the run's folder, however the run was started.
namespace ballast {

ExitStatus status(const Arguments& arguments);
ExitStatus stop(const Arguments& arguments);

}  // namespace ballast
