#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "trainer/cuda/runtime.h"

namespace ballast::cuda {

// Runs the offloaded optimizer's work as host functions of a CUDA stream. CUDA then sees every dependency between the
// host and the GPU as an event, and can't schedule two streams in an order that deadlocks. A task mustn't call CUDA.
class HostTasks {
 public:
  void push(cudaStream_t stream, std::function<void()> work) const {
    auto task = std::make_unique<Task>(state_, std::move(work));
    check(cudaLaunchHostFunc(stream, run, task.get()));
    std::ignore = task.release();  // `run` owns it now
  }

  // Rethrows the error of a task that failed. The tasks after that one are skipped and the stream goes on, so nothing
  // that waits for the stream hangs.
  void throw_if_failed() const {
    if (state_->has_failed) std::rethrow_exception(state_->error);
  }

  // Waits for the task that is running, and cancels the others. The memory that they would use may then be freed.
  void stop() const {
    const std::scoped_lock lock(state_->running);
    state_->is_stopped = true;
  }

 private:
  struct State {
    std::mutex running;
    bool is_stopped = false;
    std::exception_ptr error;
    std::atomic<bool> has_failed = false;
  };
  struct Task {
    std::shared_ptr<State> state;
    std::function<void()> work;
  };

  static void run(void* queued) {
    const std::unique_ptr<Task> task(static_cast<Task*>(queued));
    State& state = *task->state;
    const std::scoped_lock lock(state.running);
    if (state.is_stopped || state.has_failed) return;
    try {
      task->work();
    } catch (...) {
      state.error = std::current_exception();
      state.has_failed = true;
    }
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace ballast::cuda
