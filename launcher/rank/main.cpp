// The rank program, which `ballast train`, `eval`, `generate` and `doctor` become.
#include <algorithm>
#include <thread>

#include "io/host.h"
#include "io/log.h"
#include "launcher/common/command_line.h"
#include "launcher/common/mpi_folders.h"
#include "launcher/common/orders.h"
#include "launcher/common/signals.h"
#include "launcher/rank/heartbeat.h"
#include "launcher/rank/inference.h"
#include "slurm/allocation.h"
#include "trainer/device/gpus.h"
#include "trainer/doctor/doctor.h"
#include "trainer/plan/machine.h"
#include "trainer/training_run.h"

namespace ballast {
namespace {

std::atomic<int> stop_signal = 0;
std::optional<orders::ForRank> supervision;

// Until the run is about to take its folder there is nothing to save or to record. Under a supervisor, that is its
// decision. A second Ctrl-C ends the process at once.
void note_signal(int number) {
  if (!activity.heeds_stops && !supervision) std::_Exit(static_cast<int>(ExitStatus::stopped));
  if (number == SIGINT) std::signal(SIGINT, SIG_DFL);
  int none = 0;
  stop_signal.compare_exchange_strong(none, number);
}

// LibTorch's destructors take a fifth of a second to unregister its operators one by one. Exit handlers run in the
// reverse of their order here, so this one ends the process after all that the program has set up is gone, and before
// those.
[[gnu::constructor(101)]] void skip_teardown_of_libraries() {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // which report at the very end
  on_exit(
      [](int status, void* /*unused*/) {
        std::fflush(nullptr);
        std::_Exit(status);
      },
      nullptr);
#endif
}

ExitStatus conclude(ExitStatus status, const std::string& error, bool is_shared) {
  if (!error.empty()) log::write(log::Level::error, error);
  if (supervision) reports::send(0, reports::Result{status, error, is_shared, activity.step});
  return status;
}

// For an error that the other ranks don't know of, and may be waiting in a collective behind.
[[noreturn]] void end_all_ranks(const World& world, const TrainingRun* run, const std::exception& error) {
  if (supervision) {
    conclude(exit_status_of(error), error.what(), false);
    std::this_thread::sleep_for(std::chrono::seconds(1));  // an abort can overtake the report
  } else {
    // If several ranks fail alike, the lowest ends the others before they repeat it. mpirun takes a second over that.
    std::this_thread::sleep_for(std::chrono::milliseconds(1500) * std::min(world.rank(), 4));
    log::write(log::Level::error,
               world.is_first() ? error.what() : fmt::format("rank {}: {}", world.rank(), error.what()));
    if (run != nullptr) run->record_failure(error.what());
  }
  World::abort(exit_status_of(error));
}

// srun without PMIx starts each task as a world of its own, and all would train alone in one folder.
[[noreturn]] void refuse_separate_worlds(const slurm::Task& task) {
  if (supervision) {
    reports::send(
        0, reports::Result{.status = ExitStatus::bad_input,
                           .error = "srun started tasks that can't find each other, as this Slurm's PMIx doesn't "
                                    "suit Ballast's MPI. Set `cluster.launcher: mpirun`.",
                           .is_alone = true});
    std::_Exit(static_cast<int>(ExitStatus::bad_input));
  }
  if (task.number > 0) {
    std::this_thread::sleep_for(std::chrono::seconds(2));  // srun may kill the first task as soon as another fails
    std::_Exit(static_cast<int>(ExitStatus::bad_input));
  }
  throw InputError(
      "srun started {} tasks that can't find each other. Add --mpi=pmix to srun. If this Slurm lacks PMIx, use "
      "`ballast launch` or mpirun in its place.",
      task.count);
}

// From Slurm 22.05 to 23.02, srun doesn't inherit sbatch's --cpus-per-task.
void warn_of_unused_cores() {
  const long asked = std::strtol(variable("SLURM_CPUS_PER_TASK").c_str(), nullptr, 10);
  const bool by_srun = !variable("SLURM_STEP_ID").empty() && variable("OMPI_COMM_WORLD_SIZE").empty();
  if (by_srun && !supervision && std::ssize(allowed_cpus()) < asked)
    log::warning("The job has {0} cores for each task, and this one may use {1}. Add --cpus-per-task={0} to srun.",
                 asked, allowed_cpus().size());
}

void warn_of_bound_gpus() {
  const std::optional<slurm::Allocation> allocation = slurm::Allocation::at_hand();
  const std::string visible = variable("CUDA_VISIBLE_DEVICES");
  if (supervision || visible.empty() || !allocation || !allocation->has_gpus_per_task) return;
  const std::string by_mpirun = variable("OMPI_COMM_WORLD_LOCAL_SIZE");
  const std::string on_node = by_mpirun.empty() ? variable("SLURM_STEP_TASKS_PER_NODE") : by_mpirun;
  if (std::ranges::count(visible, ',') + 1 < std::strtol(on_node.c_str(), nullptr, 10))
    log::warning(
        "--gpus-per-task hides the other ranks' GPUs from each rank, which NCCL may fail on. Add "
        "--gpu-bind=none to srun, or use `ballast launch`.");
}

// For the check of a site: shows that the ranks can talk to each other, and which GPUs each sees.
ExitStatus run_roll_call(const World& world) {
  world.all_gather(host_name());
  const std::string named = variable("CUDA_VISIBLE_DEVICES");
  fmt::print("{}{}\n", reports::roll_call,
             named.empty() ? fmt::format("{} that Slurm doesn't name", local_gpus().size()) : named);
  return ExitStatus::done;
}

ExitStatus run_doctor(const World& world, const std::vector<std::string>& words) {
  Config config{.file = "ballast doctor"};
  world.agree([&] {
    const Arguments arguments(doctor_syntax(), words);
    config.hardware.device = arguments.device();
    if (arguments.has("folder") && !slurm::Allocation::is_at_hand_as_whole())
      throw InputError(
          "ballast doctor: --folder is for the check of a site. Run it once, inside an allocation, without srun or "
          "mpirun.");
  });
  return doctor::examine(world, config);
}

LaunchRequest launch_request(const Arguments& arguments) {
  LaunchRequest request{arguments.config_source(), arguments.has("fresh"), supervision.has_value(),
                        arguments.has("profile")};
  if (supervision) {
    request.source.is_quiet = true;
    request.source.copied_from = supervision->config_name;
    request.lineage = {"supervised", supervision->launch};
    if (!supervision->mirror_id.empty()) request.relay = {supervision->mirror_id, supervision->mirror_step};
  } else if (const std::optional<slurm::Allocation> allocation = slurm::Allocation::at_hand()) {
    request.slurm_job = allocation->job;
    request.lineage = {"job-" + allocation->job, allocation->requeues};
  }
  return request;
}

ExitStatus run_command(std::string_view command, const std::vector<std::string>& words) {
  configure_gpu_libraries();
  supervision = orders::received<orders::ForRank>();
  if (supervision) start_heartbeat(stop_signal);
  command == "train" ? on_stop_signals(note_signal) : mask_stop_signals(SIG_UNBLOCK);
  const slurm::Task task = slurm::Task::at_hand();
  if (task.count > 1 && variable("PMIX_RANK").empty() && variable("PMI_RANK").empty()) refuse_separate_worlds(task);
  // PMIx's shared store must be mapped at its server's address, which now and then is taken in a rank.
  setenv("PMIX_MCA_gds", "hash", 0);
  // MPI aborts a rank whose peer has died, and srun then kills every shepherd. The dead rank's must first say why.
  if (supervision) setenv("OMPI_MCA_opal_abort_delay", "2", 0);
  const RankFolder mpi_files;
  const World world;
  if (world.size() < task.count) refuse_separate_worlds(task);

  std::signal(SIGXFSZ, SIG_IGN);  // so that a write past `ulimit -f` fails with a message
  if (!world.is_first()) log::silence();
  warn_of_unused_cores();
  warn_of_bound_gpus();
  std::optional<TrainingRun> run;
  try {
    if (command == "doctor") return run_doctor(world, words);
    if (command == "roll-call") return run_roll_call(world);
    if (command == "eval") return run_eval(world, words);
    if (command == "generate") return run_generate(world, words);
    std::optional<LaunchRequest> request;
    world.agree([&] { request = launch_request({train_syntax(), words}); });
    run.emplace(world, *request, stop_signal);
    const ExitStatus status = run->train();
    return world.is_first() ? conclude(status, "", true) : status;
  } catch (const SharedError& error) {
    return world.is_first() ? conclude(error.status(), error.what(), true) : error.status();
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
    return static_cast<int>(conclude(exit_status_of(error), error.what(), false));
  }
}
