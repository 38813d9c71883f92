#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "checkpoint/manifest.h"

namespace ballast::checkpoint {

// A committed checkpoint. Damage throws InputError, naming the file. Use it from one thread at a time.
class Reader {
 public:
  explicit Reader(const fs::path& folder);  // reads the manifest, and checks that the shards are there in full
  Reader(Reader&&) noexcept;
  Reader& operator=(Reader&&) noexcept;
  ~Reader();

  const fs::path& folder() const;
  const Manifest& manifest() const;

  // Fills `into` with the array's elements from `first` on. Opens only the shards, and reads and checks only the
  // blocks, that hold them.
  void read(const std::string& tensor, const std::string& field, int64_t first, std::span<std::byte> into);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ballast::checkpoint
