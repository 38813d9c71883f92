#pragma once

#include <memory>
#include <span>

#include "io/files.h"

namespace ballast {

class ByteSource {
 public:
  virtual ~ByteSource() = default;

  // Returns how many bytes it gave, which is 0 only at the end.
  virtual size_t read(std::span<char> into) = 0;
  // How much of the underlying input has been read. For a compressed file, it counts compressed bytes.
  virtual int64_t bytes_read() const = 0;
};

// Unpacks gzip and zstd, which it knows by their first bytes. Reading refuses a file that is damaged or cut short.
std::unique_ptr<ByteSource> open_bytes(const fs::path& path);

}  // namespace ballast
