#pragma once

#include <string>
#include <vector>

#include "io/config/config.h"
#include "trainer/model/architecture.h"
#include "trainer/plan/hardware.h"
#include "trainer/plan/parameters.h"

namespace ballast {

// Returns the config's global_batch_size. If that is unset, it returns the default for this many ranks.
int64_t global_batch_of(const Config& config, int ranks);

// Marks a job that only runs forward, for `ballast eval` or `generate`. Its plan has no room for training.
struct Inference {
  int64_t cache_slots = 0;  // the answers that each rank generates at once
};

// What is to be trained, and on what hardware: all that a memory plan starts from.
struct Job {
  // Fixes the config's global_batch_size, if it is unset.
  Job(Config job_config, Architecture architecture, Hardware job_hardware, std::optional<Inference> only_forward = {});

  int64_t global_batch_size() const { return *config.loop.global_batch_size; }
  NumberType compute_type(int rank) const;
  // Whether a matrix in this format is converted before the rank multiplies by it. A CPU's product widens as it reads.
  bool expands(Format format, int rank) const;
  bool rebalances() const;   // rows may move between ranks, as their speeds turn out
  bool scales_loss() const;  // some rank computes in fp16
  // Whether a result needs more tensors than a checkpoint holds, though the run has no adapter.
  bool is_partial() const;
  // What the user should know about how the config was taken.
  std::vector<std::string> notices() const;

  Config config;
  Architecture model;
  Hardware hardware;
  NumberType storage_type;  // of the trainable weights, as they are gathered
  Parameters parameters;
  std::optional<Inference> inference;
};

}  // namespace ballast
