#pragma once

#include "io/error.h"
#include "launcher/common/command_line.h"

namespace ballast {

struct Command {
  Syntax syntax;
  ExitStatus (*run)(const Arguments& arguments);  // null for a command that ballast-rank runs
};

std::vector<Command> all_commands();

}  // namespace ballast
