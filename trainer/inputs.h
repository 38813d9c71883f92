#pragma once

#include "checkpoint/mirror.h"
#include "io/data/prepared.h"
#include "io/run/run_state.h"
#include "trainer/comm/survey.h"
#include "trainer/model/sources.h"
#include "trainer/shard/initial_weights.h"

namespace ballast {

// How the ranks were started.
struct LaunchRequest {
  // A requeued job runs its script again, and mustn't undo its own work.
  bool starts_afresh(const RunState& state) const { return fresh && !(is_requeued() && state.fresh_job == slurm_job); }
  bool is_requeued() const { return !slurm_job.empty() && lineage.order > 0; }

  ConfigSource source;
  bool fresh = false;
  bool is_supervised = false;
  bool profile = false;
  std::string slurm_job;  // unless a supervisor deals with Slurm
  checkpoint::Lineage lineage;
  std::optional<checkpoint::MirrorRecord> relay;  // the copy to go on from, in place of the newest checkpoint
};

// All that a run reads, opened and checked on every rank. Nothing in output_dir has been touched yet.
struct Inputs {
  Job job;
  DeviceSetup device;
  GpuLinks links;
  ModelSources sources;
  InitialWeights weights;
  PreparedData data;
  std::string adapter_checksum;  // on the first rank, of an adapter that is a part of the reference
  std::string base_fingerprint;  // these three on the first rank
  std::map<std::string, std::string> base_checksums;
  checkpoint::Attachments attachments;
};

// Collective. The first rank downloads and tokenises while the others wait. A job that can't fit is refused before
// either. Unless it starts afresh, an unset global batch is that of the run being resumed.
Inputs open_inputs(const World& world, const LaunchRequest& request);

}  // namespace ballast
