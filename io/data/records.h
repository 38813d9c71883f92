#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/files.h"
#include "io/json.h"

namespace ballast {

constexpr int64_t max_record_bytes = int64_t{64} << 20;

// A record that is cut out of its file but not yet parsed, which is work for any thread.
struct RawRecord {
  std::string text;
  int64_t line = 0;
  int64_t number = 0;  // from 1 in an array, where records may share a line; else 0
};

// Cuts a JSON Lines file, or a file of one JSON array, into records, holding little more than one in memory.
class RecordReader {
 public:
  // Refuses, by name, a file in any other format.
  explicit RecordReader(const fs::path& path);

  // Returns false at the end of the file.
  bool next(RawRecord& record);

  int64_t bytes_read() const { return file_offset_ - std::ssize(buffer_) + static_cast<int64_t>(at_); }

  // For messages: "train.jsonl, line 7".
  std::string place_of(const RawRecord& record) const;

 private:
  bool has_more();
  bool skip_whitespace();
  void take_until(size_t end, RawRecord& record);
  bool next_line(RawRecord& record);
  bool next_element(RawRecord& record);
  void take_element(RawRecord& record);

  File file_;
  int64_t file_size_;
  int64_t file_offset_ = 0;
  std::string buffer_;
  size_t at_ = 0;
  int64_t line_ = 1;
  int64_t element_count_ = 0;
  bool is_array_ = false;
  bool array_closed_ = false;
};

// The record as a JSON object. Thread-safe. Its InputError leaves naming the place to the caller.
Json parse_record(const RawRecord& record);

}  // namespace ballast
