#include "io/hash.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <new>
#include <vector>

namespace ballast {

uint64_t checksum(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

Fingerprint::Fingerprint() : state_(XXH3_createState(), [](XXH3_state_s* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_128bits_reset(state_.get());
}

Fingerprint& Fingerprint::add(int64_t number) {
  XXH3_128bits_update(state_.get(), &number, sizeof number);
  return *this;
}

Fingerprint& Fingerprint::add(std::span<const std::byte> bytes) {
  add(std::ssize(bytes));
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Fingerprint& Fingerprint::add_contents(const fs::path& path) {
  const File file = File::open(path);
  const int64_t size = file.size();
  add(size);
  std::vector<std::byte> buffer(size_t{1} << 20);
  for (int64_t offset = 0; offset < size; offset += std::ssize(buffer)) {
    const auto piece = std::span(buffer).first(std::min(std::ssize(buffer), size - offset));
    file.read_at(offset, piece);
    XXH3_128bits_update(state_.get(), piece.data(), piece.size());
  }
  return *this;
}

std::string Fingerprint::hex() const {
  const XXH128_hash_t digest = XXH3_128bits_digest(state_.get());
  return fmt::format("{:016x}{:016x}", digest.high64, digest.low64);
}

}  // namespace ballast
