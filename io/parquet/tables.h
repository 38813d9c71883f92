#pragma once

#include <arrow/record_batch.h>
#include <parquet/exception.h>

#include <memory>

// Opens Parquet and Arrow files. An InputError from here doesn't name the file: the caller puts the name before it.
namespace ballast {

template <typename T>
T value_of(arrow::Result<T> result) {
  PARQUET_THROW_NOT_OK(result.status());
  return std::move(result).ValueUnsafe();
}

struct Table {
  int64_t row_count = 0;
  arrow::RecordBatchIterator batches;
};

Table open_parquet(const char* path);
Table open_arrow(const char* path);  // in its stream form, which `datasets` writes, or its file form

}  // namespace ballast
