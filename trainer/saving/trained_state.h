#pragma once

#include "checkpoint/manifest.h"
#include "trainer/optim/optimizer.h"
#include "trainer/shard/load.h"

namespace ballast {

// A rank's share of what training changes, as saving and resuming see it: named arrays that can be written and read.
class TrainedState {
 public:
  TrainedState(RankState& rank, Optimizer& optimizer) : rank_(rank), optimizer_(optimizer) {}

  const World& world() const { return rank_.world; }
  const Job& job() const { return rank_.job; }
  const Plan& plan() const { return rank_.plan; }

  // The ranges that this rank saves, once the latest update is done. Of several replicas, one saves.
  std::vector<HeldArray> arrays_to_save() const;
  // Copies the arrays to the host, and points `arrays` at the copies. Returns false if the plan has no room for that.
  bool take_snapshot(std::vector<HeldArray>& arrays) const;
  // Writes the arrays as the rank's shard, through the rank's one `save_staging` buffer, and returns the receipt. With
  // no arrays, it writes nothing and the receipt is empty.
  std::string write_shard(const fs::path& folder, const checkpoint::Manifest& manifest,
                          const std::vector<HeldArray>& arrays, const std::function<void()>& when_read = {}) const;

  void load_weights(const WeightSource& source) const { load_shards(rank_, true, source); }  // collective
  std::vector<HeldArray> optimizer_arrays() const { return optimizer_.state(); }
  // `to` is a part of one of the `optimizer_arrays`.
  void write(ConstBytes from, Bytes to) const { rank_.memory.write(from, to); }

 private:
  RankState& rank_;
  Optimizer& optimizer_;
};

}  // namespace ballast
