#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"

namespace ballast::checkpoint {

// A committed checkpoint. Damage throws Damage, an InputError that names the file; a newer format, a plain InputError.
// It keeps one block in memory and at most 64 files open. Use it from one thread at a time.
class Reader {
 public:
  explicit Reader(const fs::path& folder);  // reads the manifest, and checks that the shards are there in full
  Reader(Reader&&) noexcept;
  Reader& operator=(Reader&&) noexcept;
  ~Reader();

  const fs::path& folder() const;
  const Manifest& manifest() const;
  std::vector<Array> arrays() const;
  std::vector<std::string> attachment_names() const;  // "config.yaml", "model/config.json" and so on

  // Fills `into` with the array's elements from `first` on. Opens only the shards, and reads and checks only the
  // blocks, that hold them.
  void read(const std::string& tensor, const std::string& field, int64_t first, std::span<std::byte> into);

  std::string attachment(const std::string& name) const;

  // Checks every byte of every shard and attachment. Returns a message for each damaged file.
  std::vector<std::string> verify();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ballast::checkpoint
