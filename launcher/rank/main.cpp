// The rank program, which `ballast train` and `ballast doctor` become.
#include <csignal>
#include <thread>

#include "io/log.h"
#include "launcher/command_line.h"
#include "trainer/doctor/doctor.h"
#include "trainer/training_run.h"

namespace ballast {
namespace {

std::atomic<bool> stop_requested = false;

// Each asks for a checkpoint and a stop. A second Ctrl-C ends the process at once.
void stop_on_signals() {
  struct sigaction action{};
  action.sa_handler = [](int) { stop_requested = true; };
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2}) {
    action.sa_flags = SA_RESTART | (signal == SIGINT ? static_cast<int>(SA_RESETHAND) : 0);
    sigaction(signal, &action, nullptr);
  }
}

// For an error that the other ranks don't know of, and may be waiting in a collective behind.
[[noreturn]] void end_all_ranks(const World& world, const TrainingRun* run, const std::exception& error) {
  // If several ranks fail alike, the lowest ends the others before they repeat it.
  std::this_thread::sleep_for(std::chrono::milliseconds(250) * std::min(world.rank(), 8));
  log::write(log::Level::error,
             world.is_first() ? error.what() : fmt::format("rank {}: {}", world.rank(), error.what()));
  if (run != nullptr) run->record_failure(error.what());
  World::abort(exit_status_of(error));
}

Config doctor_config(const Arguments& arguments) {
  Config config{.file = "ballast doctor"};
  const std::string asked = arguments.text("device").value_or("auto");
  for (const DeviceKind kind : {DeviceKind::cuda, DeviceKind::cpu, DeviceKind::simulated})
    if (name_of(kind) == asked) config.hardware.device = kind;
  if (!config.hardware.device && asked != "auto")
    throw InputError("--device must be cuda, cpu or simulated, not \"{}\".", asked);
  return config;
}

ExitStatus run_command(std::string_view command, const std::vector<std::string>& words) {
  const World world;
  std::signal(SIGXFSZ, SIG_IGN);  // so that a write past `ulimit -f` fails with a message
  if (!world.is_first()) log::silence();
  std::optional<TrainingRun> run;
  try {
    if (command == "doctor") {
      Config config;
      world.agree([&] { config = doctor_config({doctor_syntax(), words}); });
      return doctor::examine(world, config);
    }
    std::optional<Arguments> arguments;
    world.agree([&] { arguments.emplace(train_syntax(), words); });
    run.emplace(world, arguments->config_source(), arguments->has("fresh"));
    stop_on_signals();
    return run->train(stop_requested);
  } catch (const SharedError& error) {
    if (world.is_first()) log::write(log::Level::error, error.what());
    return error.status();
  } catch (const std::exception& error) {
    end_all_ranks(world, run ? &*run : nullptr, error);
  }
}

}  // namespace
}  // namespace ballast

int main(int count, char** words) {
  using namespace ballast;
  try {
    return static_cast<int>(run_command(count > 1 ? words[1] : "", {words + std::min(count, 2), words + count}));
  } catch (const std::exception& error) {
    log::write(log::Level::error, error.what());
    return static_cast<int>(exit_status_of(error));
  }
}
