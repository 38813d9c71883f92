// The `ballast` command. It links no LibTorch, MPI or CUDA, and hands `train` over to the rank program, which does.
#include <algorithm>
#include <cerrno>
#include <cstring>

#include "io/log.h"
#include "launcher/commands.h"
#include "launcher/launch.h"
#include "launcher/site_check.h"

namespace ballast {
namespace {

constexpr const char* version =
#include "version.inc"
    ;

std::string overview(const std::vector<Command>& commands) {
  std::string text = "usage: ballast COMMAND ...\n\nFine-tunes language models, sharded over MPI ranks.\n\n";
  for (const Command& command : commands)
    text += fmt::format("  {:<13}{}\n", command.syntax.name, command.syntax.summary);
  return text +
         "\nexample:\n"
         "  ballast init HuggingFaceTB/SmolLM2-135M-Instruct chat.jsonl -o lora.yaml\n"
         "  ballast launch lora.yaml\n"
         "  ballast generate outputs/run --prompt 'Why is the sky blue?'\n"
         "\n`ballast COMMAND --help` says more, and `ballast --version` names the build.\n"
         "Exit status: 0 done; 1 failed; 2 bad input; 3 doesn't fit; 75 stopped after a checkpoint, run it again.\n";
}

ExitStatus run(std::span<char*> words) {
  const std::vector<Command> commands = all_commands();
  if (words.size() < 2) throw InputError("a command is missing.\n{}", overview(commands));
  const std::string_view name = words[1];
  if (name == "--help" || name == "-h" || name == "help" || name == "--version") {
    fmt::print("{}", name == "--version" ? version : overview(commands));
    return ExitStatus::done;
  }
  const auto command = std::ranges::find(commands, name, [](const Command& it) { return it.syntax.name; });
  if (command == commands.end()) throw InputError("\"{}\" isn't a command. See `ballast --help`.", name);

  const std::vector<std::string> rest(words.begin() + 2, words.end());
  if (std::ranges::any_of(rest, [](const std::string& word) { return word == "--help" || word == "-h"; })) {
    fmt::print("{}", help_text(command->syntax));
    return ExitStatus::done;
  }
  if (name == "train") return train(rest);
  if (name == "doctor") check_site_at_hand(rest);
  if (command->run == nullptr) become_rank_program(std::string(name), rest);
  return command->run(Arguments(command->syntax, rest));
}

}  // namespace
}  // namespace ballast

int main(int count, char** words) {
  using namespace ballast;
  try {
    const ExitStatus status = run({words, static_cast<size_t>(count)});
    if (std::fflush(stdout) != 0) throw Failure("Can't write the output: {}.", std::strerror(errno));
    return static_cast<int>(status);
  } catch (const std::exception& error) {
    log::write(log::Level::error, error.what());
    return static_cast<int>(exit_status_of(error));
  }
}
