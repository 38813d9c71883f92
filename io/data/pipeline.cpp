#include "io/data/pipeline.h"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "io/data/permutation.h"
#include "io/error.h"
#include "io/progress.h"

namespace ballast {
namespace {

constexpr size_t chunk_bytes = size_t{64} << 10;
constexpr size_t chunks_per_thread = 4;               // how far the others may run ahead of a slow one
constexpr size_t bytes_per_thread = size_t{1} << 20;  // so large records are held one at a time

struct Chunk {
  const DataFile* file = nullptr;  // a chunk is from one
  std::shared_ptr<const RecordReader> reader;
  std::vector<RawRecord> records;
  std::vector<EncodedSample> samples;
  std::exception_ptr error;  // follows the samples
  size_t bytes = 0;          // of the records
  int64_t end_offset = 0;
  bool encoded = false;
};

int64_t size_of(const DataFile& file) { return File::open(file.path).size(); }

// Is asked about each of a source's records in turn.
using Chooser = std::function<bool()>;

// Reads a part's files one after another, and passes over the records outside its slice.
class PartReader {
 public:
  PartReader(const Source::Part& part, const Chooser& is_chosen) : files_(part.files), is_chosen_(is_chosen) {
    range_ = part.slice.needs_count() ? part.slice.range(count_records()) : part.slice.range();
  }

  // Returns whether more may follow.
  bool read(Chunk& chunk) {
    if (file_ == files_.size() || position_ >= range_.end) return false;
    if (!reader_) reader_ = open_records(files_[file_]);
    chunk.file = &files_[file_];
    chunk.reader = reader_;
    for (size_t bytes = 0; bytes < chunk_bytes && position_ < range_.end;) {
      RawRecord record;
      if (!reader_->next(record)) {
        reader_.reset();
        earlier_bytes_ += size_of(files_[file_++]);
        break;
      }
      bytes += record.text.size() + 1;
      if (position_++ < range_.begin || (is_chosen_ && !is_chosen_())) continue;
      chunk.bytes += record.text.size();
      chunk.records.push_back(std::move(record));
    }
    chunk.end_offset = earlier_bytes_ + (reader_ ? reader_->bytes_read() : 0);
    return true;
  }

  int64_t records_in_slice() const {
    return std::max<int64_t>(0, std::min(range_.end, count_records()) - range_.begin);
  }

  int64_t total_bytes() const {
    int64_t bytes = 0;
    for (const DataFile& file : files_) bytes += size_of(file);
    return bytes;
  }

 private:
  int64_t count_records() const {
    int64_t count = 0;
    for (const DataFile& file : files_) count += open_records(file)->count_records();
    return count;
  }

  const std::vector<DataFile>& files_;
  const Chooser& is_chosen_;
  RecordRange range_;
  size_t file_ = 0;
  std::shared_ptr<RecordReader> reader_;
  int64_t position_ = 0;
  int64_t earlier_bytes_ = 0;
};

// Each thread in turn reads a chunk, encodes it outside the lock, and hands over whatever is next in file order.
class Pipeline {
 public:
  Pipeline(const Source::Part& part, const Chooser& is_chosen, const std::string& name, const Encoder& encode,
           const std::function<void(const EncodedSample&)>& consume)
      : reader_(part, is_chosen),
        encode_(encode),
        consume_(consume),
        progress_("Preparing " + name.substr(name.rfind('/') + 1), Progress::Unit::bytes, reader_.total_bytes()) {}

  void run(int thread_count) {
    {
      std::vector<std::jthread> others;
      for (int thread = 1; thread < thread_count; ++thread) others.emplace_back([=, this] { work(thread_count); });
      work(thread_count);
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void work(size_t threads) {
    std::unique_lock lock(mutex_);
    while (true) {
      moved_.wait(lock, [&] {
        return finished_ || (chunks_.size() < chunks_per_thread * threads && held_bytes_ < bytes_per_thread * threads);
      });
      if (finished_) return;
      Chunk& chunk = chunks_.emplace_back();
      read(chunk);
      held_bytes_ += chunk.bytes;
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
      finished_ = !reader_.read(chunk);
    } catch (...) {
      chunk.error = std::current_exception();
      finished_ = true;
    }
  }

  static auto naming_place(const Chunk& chunk, const RawRecord& record, const auto& work) {
    try {
      return work();
    } catch (const InputError& error) {
      throw InputError("{}: {}", place_of(chunk.file->path, record), error.what());
    }
  }

  EncodedSample encode(const Chunk& chunk, const RawRecord& record) const {
    return naming_place(chunk, record, [&] {
      EncodedSample sample = encode_(chunk.reader->parse(record));
      chunk.reader->check(record, sample.account);
      return sample;
    });
  }

  void encode(Chunk& chunk) const {
    try {
      for (RawRecord& record : chunk.records) {
        chunk.samples.push_back(encode(chunk, record));
        std::string().swap(record.text);
      }
    } catch (...) {
      chunk.error = std::current_exception();
    }
  }

  void hand_over() {
    try {
      for (; !error_ && !chunks_.empty() && chunks_.front().encoded; chunks_.pop_front()) {
        const Chunk& chunk = chunks_.front();
        if (chunk.error) std::rethrow_exception(chunk.error);
        for (size_t at = 0; at < chunk.samples.size(); ++at)
          naming_place(chunk, chunk.records[at], [&] { consume_(chunk.samples[at]); });  // which may tokenise it
        held_bytes_ -= chunk.bytes;
        if (chunk.file != nullptr) progress_.update(chunk.end_offset);
      }
    } catch (...) {
      error_ = std::current_exception();
      finished_ = true;
    }
  }

  PartReader reader_;
  const Encoder& encode_;
  const std::function<void(const EncodedSample&)>& consume_;
  Progress progress_;
  std::mutex mutex_;
  std::condition_variable moved_;
  std::deque<Chunk> chunks_;  // keeps each in its place while others come and go
  size_t held_bytes_ = 0;
  bool finished_ = false;  // nothing more is to be read
  std::exception_ptr error_;
};

// The counts are those of Axolotl, whose first shards take the records that are left over.
Chooser chooser_for(const Source& source, int64_t seed) {
  if (!source.sampling) return {};
  const auto [shards, index, weight] = *source.sampling;
  int64_t total = 0;
  for (const Source::Part& part : source.parts) total += PartReader(part, {}).records_in_slice();
  if (total == 0) return {};
  const int64_t first = total / shards * index + std::min(index, total % shards);
  const int64_t size = total / shards + (index < total % shards ? 1 : 0);
  const int64_t count = std::min(size, std::max<int64_t>(1, static_cast<int64_t>(static_cast<double>(size) * weight)));
  return [=, order = Permutation(total, seed, Permutation::Purpose::sampling), next = int64_t{0}]() mutable {
    const int64_t place = next < total ? order(next++) : -1;
    return place >= first && place < first + count;
  };
}

}  // namespace

int usable_cores() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void encode_source(const Source& source, const Encoder& encode, int thread_count,
                   const std::function<void(const EncodedSample&)>& consume, int64_t sampling_seed) {
  const Chooser is_chosen = chooser_for(source, sampling_seed);
  for (const Source::Part& part : source.parts)
    Pipeline(part, is_chosen, source.name, encode, consume).run(thread_count);
}

}  // namespace ballast
