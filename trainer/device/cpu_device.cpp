#include <algorithm>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "trainer/device/device.h"
#include "trainer/device/pages.h"
#include "trainer/kernels/cpu_kernels.h"

namespace ballast {
namespace {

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

// The network stream has a thread, so that gathers and reductions overlap with arithmetic. The other streams are the
// calling thread itself, and their events have always passed.
class CpuDevice final : public Device {
 public:
  Bytes allocate(Place place, int64_t bytes) override {
    if (place == Place::device) peak_bytes_ += bytes;
    return arenas_.emplace_back(bytes, std::byte{0}).bytes();
  }
  int64_t peak_bytes() const override { return peak_bytes_; }

  Kernels& kernels(Stream /*stream*/) override { return kernels_; }
  void copy(Stream stream, ConstBytes from, Bytes to) override {
    submit(stream, {}, [from, to = slice(to, 0, std::ssize(from))] { std::ranges::copy(from, to.begin()); });
  }
  void zero(Stream stream, Bytes bytes) override {
    submit(stream, {}, [bytes] { std::ranges::fill(as_span<char>(bytes), char{0}); });
  }
  void submit(Stream stream, std::vector<Access> /*accesses*/, std::function<void()> work) override {
    stream == Stream::network ? network_.push(std::move(work)) : work();
  }

  Event record(Stream stream) override {
    return stream == Stream::network ? std::make_shared<int64_t>(network_.pushed()) : nullptr;
  }

 private:
  void block(Stream stream, const Event& event, Caller caller) override {
    if (stream != Stream::network) block_caller(event, caller);
  }
  void block_caller(const Event& event, Caller /*caller*/) override {
    if (event) network_.wait_for(*static_cast<const int64_t*>(event.get()));
  }

  std::list<Pages> arenas_;
  int64_t peak_bytes_ = 0;
  CpuKernels kernels_;
  Worker network_;  // last, so that it stops before the memory goes
};

}  // namespace

std::unique_ptr<Device> make_cpu_device() { return std::make_unique<CpuDevice>(); }

}  // namespace ballast
