#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace ballast {

// A thread that runs tasks in order. After one fails it runs no more, and every wait throws that error.
class Worker {
 public:
  void push(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    ++pushed_;
    changed_.notify_all();
  }

  int64_t pushed() const { return pushed_; }

  bool has_done(int64_t count) {
    const std::scoped_lock lock(mutex_);
    if (error_) std::rethrow_exception(error_);
    return done_ >= count;
  }

  // Drops the tasks that haven't started. One that waits for something else should watch `stopping`.
  void stop() {
    thread_.request_stop();
    thread_.join();
  }
  bool stopping() const { return thread_.get_stop_token().stop_requested(); }

  void wait_for(int64_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= count || error_; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !tasks_.empty() && !error_; }) && !stop.stop_requested()) {
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exception_ptr error;
      try {
        task();
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      error_ = error;
      ++done_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> tasks_;
  int64_t pushed_ = 0;
  int64_t done_ = 0;
  std::exception_ptr error_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

}  // namespace ballast
