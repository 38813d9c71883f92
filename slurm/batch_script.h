#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/files.h"
#include "io/process.h"

namespace ballast::slurm {

// sbatch's options, by their long names. "true" gives an option with no value, and "false" leaves the option out.
using Options = std::map<std::string, std::string>;

struct BatchScript {
  std::string text() const;
  // The options again, for sbatch's command line. SBATCH_* variables would override a directive, which also can't hold
  // a line break.
  Words arguments() const;

  std::vector<Options> components;  // more than one make a heterogeneous job
  std::vector<std::string> setup;   // the only text that the shell interprets
  Environment exports;
  Words command;
};

// As one word for bash, on one line.
std::string shell_word(std::string_view text);

// For --output: `folder`, taken literally, and then `name`, in which %j is the job. Empty if Slurm can't spell it.
std::string output_pattern(const fs::path& folder, std::string_view name);

}  // namespace ballast::slurm
