#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "io/files.h"

struct XXH3_state_s;

namespace ballast {

// XXH3, 64 bits, with seed 0.
uint64_t checksum(std::span<const std::byte> bytes);
inline uint64_t checksum(std::string_view text) { return checksum(std::as_bytes(std::span(text))); }

// Identifies a sequence of values by XXH3, 128 bits. It guards against accidents, not against forgery.
class Fingerprint {
 public:
  Fingerprint();

  // Each call is delimited, so that "ab", "c" differs from "a", "bc".
  Fingerprint& add(std::span<const std::byte> bytes);
  Fingerprint& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }
  Fingerprint& add(int64_t number);
  Fingerprint& add_contents(const fs::path& path);

  std::string hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace ballast
