#pragma once

#include "io/error.h"
#include "launcher/common/command_line.h"

namespace ballast {

ExitStatus submit(const Arguments& arguments);

}  // namespace ballast
