#include "trainer/device/pages.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "io/error.h"
#include "io/progress.h"

namespace ballast {

Pages::Pages(int64_t size, std::byte fill) {
  if (size == 0) return;
  void* start = mmap(nullptr, static_cast<size_t>(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    throw Error(ExitStatus::does_not_fit,
                fmt::format("The system refused {} of planned memory: {}. Check `ulimit -v` and `ulimit -d`.",
                            format_bytes(size), std::strerror(errno)));
  bytes_ = {static_cast<std::byte*>(start), static_cast<size_t>(size)};
  madvise(start, bytes_.size(), MADV_HUGEPAGE);  // only a hint
  std::memset(start, std::to_integer<int>(fill), bytes_.size());
}

Pages::~Pages() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void Pages::set_accessible(bool accessible) const {
  if (!bytes_.empty() && mprotect(bytes_.data(), bytes_.size(), accessible ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
    throw Failure("Can't change the protection of the simulated device's memory: {}.", std::strerror(errno));
}

}  // namespace ballast
