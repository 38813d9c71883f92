#pragma once

#include "io/files.h"
#include "trainer/kernels/matrix.h"

struct io_context;

namespace ballast {

// A rank's arena on its node's own disk: a file with no name, which bypasses the page cache and starts as zeros.
//
// Its bytes have addresses, so that they are sliced and checked for races as memory is. Like a GPU's, those addresses
// can't be touched from the host. A failed read or write throws Failure.
class ScratchFile {
 public:
  // One side is in the file, and the other in memory. Both start on a page, and the rest of their last page moves too.
  struct Transfer {
    ConstBytes from;
    Bytes to;
  };

  ScratchFile(const fs::path& folder, int64_t size);  // takes all its room at once
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  Bytes addresses() const { return addresses_; }

  // Keeps many requests with the disk at once, and returns when all are done. One thread at a time may call it.
  void run(std::span<const Transfer> transfers) const;

  // Unlike `run`, these take bytes that start and end anywhere, and any thread may call them. The bytes pass through
  // `pages`, which must be a page longer than they are.
  ConstBytes read(ConstBytes from, Bytes pages) const;
  void write(ConstBytes from, Bytes to, Bytes pages) const;

 private:
  void release() noexcept;
  void move_pages(bool writes, int64_t offset, Bytes pages) const;
  void require_whole(bool writes, int64_t result, int64_t wanted) const;

  fs::path folder_;
  int descriptor_;
  io_context* requests_ = nullptr;
  Bytes addresses_;
};

}  // namespace ballast
