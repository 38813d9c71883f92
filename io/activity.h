#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

// What this rank is doing, for its heartbeat. Any thread may read or write it.
namespace ballast {

// In the order in which a launch first reaches them.
enum class Phase { starting, connecting, preparing, checking, loading, training, evaluating, saving, finishing };

inline std::string_view name_of(Phase phase) {
  constexpr std::array names{"starting", "starting NCCL", "preparing", "checking its device", "loading",
                             "training", "evaluating",    "saving",    "writing final/"};
  return names.at(static_cast<size_t>(phase));
}

// How long a stop waits for final/ to be written. The next launch could write it, but perhaps only after hours in a
// queue.
constexpr double seconds_for_result = 5;

struct Activity {
  std::atomic<Phase> phase = Phase::starting;
  std::atomic<int64_t> step = 0;  // the last that is done
  std::atomic<int64_t> total_steps = 0;
  std::atomic<int64_t> collectives = 0;       // issued, in the order that all ranks share
  std::atomic<int64_t> node_collectives = 0;  // issued within its node; 0 if the node has one rank
  std::atomic<int64_t> work = 0;              // grows whenever something else gets done
  std::atomic<double> save_seconds = 0;       // of the last save
  std::atomic<double> planned_step_seconds = 0;
  std::atomic<bool> heeds_stops = false;  // until this is set, a stop signal may simply end the process
};

inline Activity activity;

class PhaseScope {
 public:
  explicit PhaseScope(Phase phase) : before_(activity.phase.exchange(phase)) {}
  PhaseScope(const PhaseScope&) = delete;
  PhaseScope& operator=(const PhaseScope&) = delete;
  ~PhaseScope() { activity.phase = before_; }

 private:
  Phase before_;
};

}  // namespace ballast
