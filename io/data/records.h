#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "io/config/config.h"
#include "io/data/account.h"
#include "io/data/limits.h"
#include "io/files.h"
#include "io/json.h"

namespace ballast {

using FileType = DatasetConfig::FileType;

struct DataFile {
  fs::path path;
  FileType type = FileType::json;
  std::vector<std::string> list_columns;  // whose cells, in a table, may hold a list as JSON text
};

// A record that is cut out of its file but not yet parsed, which is work for any thread.
struct RawRecord {
  std::string text;
  int64_t line = 0;    // 0 in a file that has no lines
  int64_t number = 0;  // from 1, where the line isn't enough to find it; else 0
};

// For messages: "train.jsonl, line 7".
std::string place_of(const fs::path& path, const RawRecord& record);

// Cuts a file into records, holding little more than one in memory.
class RecordReader {
 public:
  virtual ~RecordReader() = default;

  // Fills an empty `record`. Returns false at the end of the file.
  virtual bool next(RawRecord& record) = 0;

  // The record as a JSON object. Thread-safe, beside `next` too. Its InputError leaves naming the place to the caller.
  virtual Json parse(const RawRecord& record) const = 0;

  // Tells the account if a record that parses may still have been misread. Thread-safe.
  virtual void check(const RawRecord& /*record*/, Account& /*account*/) const {}

  // Roughly how much of the file on disk lies behind.
  virtual int64_t bytes_read() const = 0;

  // Counts the records. Call it in place of `next`, as it may use them up.
  virtual int64_t count_records();
};

// The type to read a file as, which is `expected` unless its first bytes say otherwise. Refuses, by name, a file in a
// format that isn't supported.
FileType checked_type(const fs::path& path, FileType expected);

std::unique_ptr<RecordReader> open_records(const DataFile& file);

// The readers that open_records chooses from.
std::unique_ptr<RecordReader> open_json(const DataFile& file);
std::unique_ptr<RecordReader> open_csv(const DataFile& file);
std::unique_ptr<RecordReader> open_columnar(const DataFile& file);  // Parquet or Arrow

// Helpers that those readers share. All are thread-safe.
Json parse_record(const RawRecord& record);
void parse_list_columns(Json& row, const std::vector<std::string>& columns);
void require_utf8(std::string_view text);

}  // namespace ballast
