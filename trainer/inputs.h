#pragma once

#include "checkpoint/run_folder.h"
#include "io/data/prepared.h"
#include "io/model/sources.h"
#include "trainer/comm/survey.h"
#include "trainer/shard/initial_weights.h"

namespace ballast {

// All that a run reads, opened and checked on every rank. Nothing in output_dir has been touched yet.
struct Inputs {
  Job job;
  DeviceSetup device;
  ModelSources sources;
  InitialWeights weights;
  PreparedData data;
  std::string base_fingerprint;  // these two on the first rank
  checkpoint::Attachments attachments;
};

// Collective. The first rank downloads and tokenises while the others wait. A job that can't fit is refused before
// either. Unless `fresh`, an unset global batch is that of the run being resumed.
Inputs open_inputs(const World& world, const ConfigSource& source, bool fresh);

}  // namespace ballast
