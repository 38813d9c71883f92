#pragma once

#include <memory>

#include "launcher/common/mpi_folders.h"
#include "launcher/common/orders.h"
#include "launcher/supervisor/hosts.h"

namespace ballast {

// A run of srun or mpirun, with the hostfile that was written for it.
class Step {
 public:
  Step(Invocation invocation, const std::string& hostfile_text = "");

  Process& process() { return *process_; }

 private:
  std::optional<MpirunFolder> folder_;  // outlives the process
  std::optional<Process> process_;
};

// An srun that starts `ballast-helper` once, on a node of the allocation or of another job.
Invocation helper_on(const slurm::Allocation& allocation, const Host& node, const std::string& role,
                     const std::string& packed_orders, const Words& options = {});

// Starts `ballast-helper` on hosts: with srun on the nodes of an allocation, and otherwise with mpirun.
class Starter {
 public:
  // `allocation` is empty unless the hosts are its nodes.
  Starter(LaunchConfig config, std::optional<slurm::Allocation> allocation);

  // In an allocation, tries whether srun has PMIx.
  void choose_launcher();
  std::string_view name(const Placement& placement = {}) const { return uses_srun(placement) ? "srun" : "mpirun"; }
  bool leaves_binding() const;  // the user's own options bind the ranks
  // Switches to mpirun, for when srun can't start the ranks properly. Returns false if mpirun is in use already, or the
  // user has chosen the launcher or its arguments.
  bool fall_back_to_mpirun();

  // How many GPUs the job has on a node whose probe got `in_step` of them. Until Slurm 26.05.3, a step that overlaps
  // others misses GPUs on whose socket the job has no core. If that is seen, the ranks' steps no longer overlap.
  int gpus_of_job(const Host& node, int in_step);
  bool overlaps() const { return overlaps_; }
  // The variable that keeps MPI off these interfaces. Empty if the user or the site has chosen its interfaces.
  Environment avoiding(const Words& interfaces) const;

  std::unique_ptr<Step> start_ranks(const Placement& placement, const orders::ForShepherd& orders) const;
  std::unique_ptr<Step> start_helper(const Host& host, const std::string& role, const std::string& packed) const;

 private:
  // Only mpirun makes one world of several jobs.
  bool uses_srun(const Placement& placement) const { return launcher_ == Launcher::srun && !spans_jobs(placement); }
  bool has_option(std::initializer_list<std::string_view> starts) const;
  bool has_pmix() const;
  std::unique_ptr<Step> srun(const Placement& placement, const std::string& packed) const;
  std::unique_ptr<Step> mpirun(const Placement& placement, const std::string& role, const std::string& packed) const;

  LaunchConfig config_;
  std::optional<slurm::Allocation> allocation_;
  Launcher launcher_ = Launcher::mpirun;
  bool overlaps_ = true;
};

}  // namespace ballast
