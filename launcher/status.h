#pragma once

#include "io/error.h"
#include "io/json.h"
#include "launcher/common/command_line.h"

// `ballast status` and `ballast stop`. Both work from any host that sees the run's folder, however the run was started.
namespace ballast {

// What `ballast status --json` prints for the run in a folder.
Json describe_run(const fs::path& folder);

ExitStatus status(const Arguments& arguments);
ExitStatus stop(const Arguments& arguments);

}  // namespace ballast
