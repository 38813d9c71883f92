#pragma once

#include "io/error.h"
#include "launcher/common/command_line.h"

namespace ballast {

// `ballast advise`: lists a few ways to run a job on a cluster, and prints one of them as config. It submits nothing.
ExitStatus advise(const Arguments& arguments);

}  // namespace ballast
