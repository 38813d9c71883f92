#include "io/data/pipeline.h"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "io/data/records.h"
#include "io/error.h"
#include "io/progress.h"

namespace ballast {
namespace {

constexpr size_t chunk_bytes = size_t{64} << 10;
constexpr size_t chunks_per_thread = 4;  // how far the others may run ahead of a slow one

struct Chunk {
  std::vector<RawRecord> records;
  std::vector<EncodedSample> samples;
  std::exception_ptr error;  // follows the samples
  int64_t end_offset = 0;
  bool encoded = false;
};

// Each thread in turn reads a chunk, encodes it outside the lock, and hands over whatever is next in file order.
class Pipeline {
 public:
  Pipeline(const fs::path& path, const Encoder& encode, const std::function<void(const EncodedSample&)>& consume)
      : reader_(path),
        encode_(encode),
        consume_(consume),
        progress_("Preparing " + text_of(path.filename()), Progress::Unit::bytes,
                  static_cast<int64_t>(fs::file_size(path))) {}

  void run(int thread_count) {
    const size_t window = chunks_per_thread * thread_count;
    {
      std::vector<std::jthread> others;
      for (int thread = 1; thread < thread_count; ++thread) others.emplace_back([this, window] { work(window); });
      work(window);
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void work(size_t window) {
    std::unique_lock lock(mutex_);
    while (true) {
      moved_.wait(lock, [&] { return finished_ || chunks_.size() < window; });
      if (finished_) return;
      Chunk& chunk = chunks_.emplace_back();
      read(chunk);
      lock.unlock();
      encode(chunk);
      lock.lock();
      chunk.encoded = true;
      hand_over();
      moved_.notify_all();
    }
  }

  void read(Chunk& chunk) {
    try {
      for (size_t bytes = 0; bytes < chunk_bytes && !finished_;) {
        RawRecord record;
        finished_ = !reader_.next(record);
        bytes += record.text.size() + 1;
        if (!finished_) chunk.records.push_back(std::move(record));
      }
    } catch (...) {
      chunk.error = std::current_exception();
      finished_ = true;
    }
    chunk.end_offset = reader_.bytes_read();
  }

  EncodedSample encode(const RawRecord& record) const {
    try {
      return encode_(parse_record(record));
    } catch (const InputError& error) {
      throw InputError("{}: {}", reader_.place_of(record), error.what());
    }
  }

  void encode(Chunk& chunk) const {
    try {
      for (const RawRecord& record : chunk.records) chunk.samples.push_back(encode(record));
    } catch (...) {
      chunk.error = std::current_exception();
    }
  }

  void hand_over() {
    try {
      for (; !error_ && !chunks_.empty() && chunks_.front().encoded; chunks_.pop_front()) {
        const Chunk& chunk = chunks_.front();
        if (chunk.error) std::rethrow_exception(chunk.error);
        for (const EncodedSample& sample : chunk.samples) consume_(sample);
        progress_.update(chunk.end_offset);
      }
    } catch (...) {
      error_ = std::current_exception();
      finished_ = true;
    }
  }

  RecordReader reader_;
  const Encoder& encode_;
  const std::function<void(const EncodedSample&)>& consume_;
  Progress progress_;
  std::mutex mutex_;
  std::condition_variable moved_;
  std::deque<Chunk> chunks_;  // keeps each in its place while others come and go
  bool finished_ = false;     // nothing more is to be read
  std::exception_ptr error_;
};

}  // namespace

int usable_cores() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void encode_file(const fs::path& path, const Encoder& encode, int thread_count,
                 const std::function<void(const EncodedSample&)>& consume) {
  Pipeline(path, encode, consume).run(thread_count);
}

}  // namespace ballast
