#pragma once

#include "io/error.h"
#include "launcher/common/command_line.h"

namespace ballast {

// `ballast init`: a first config for a model, some data and this machine.
ExitStatus init(const Arguments& arguments);

}  // namespace ballast
