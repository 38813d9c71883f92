#pragma once

#include "launcher/supervisor/starter.h"

namespace ballast {

// After a launch has broken off, writes the newest step that is still whole in the hosts' mirror (checkpoint/mirror.h)
// to the disk as a recovery checkpoint, and frees the hosts' memory. It needs no ranks, so it also works where the run
// no longer fits, or the job is about to end.
class Rescue {
 public:
  // It gives up when `may_wait` is false.
  Rescue(const Config& config, const Starter& starter, std::vector<Host> hosts, std::function<bool()> may_wait)
      : config_(config), starter_(starter), hosts_(std::move(hosts)), may_wait_(std::move(may_wait)) {}

  // Does nothing if the run has no mirror. A failure is only a warning, as the checkpoints on the disk still stand.
  void save(const checkpoint::Lineage& lineage) const;
  void clear() const;
  void free_memory() const;  // removes these hosts' copies, but keeps the mirror's record
  bool holds_all_of(const checkpoint::MirrorRecord& record) const;

 private:
  using Errands = std::map<size_t, orders::ForMirror>;  // by the host's place in hosts_
  using Answers = std::map<size_t, reports::Mirrored>;

  Errands for_all(const orders::ForMirror& orders) const;
  Answers run(const Errands& errands, const std::function<bool()>& may_wait) const;
  void try_to_save(const checkpoint::MirrorRecord& record, const checkpoint::Lineage& lineage) const;
  // False if some file has no whole copy. Throws if one that has can't be written.
  bool collect(const Answers& offers, orders::ForMirror orders) const;

  const Config& config_;
  const Starter& starter_;
  std::vector<Host> hosts_;
  std::function<bool()> may_wait_;
};

}  // namespace ballast
