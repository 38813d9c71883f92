// Linux's own asynchronous I/O, through libaio. io_uring is no faster for requests this large, and many clusters'
// kernels lack it or forbid it.
#include "trainer/device/scratch_file.h"

#include <fcntl.h>
#include <libaio.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "io/activity.h"
#include "io/error.h"
#include "io/host.h"
#include "io/progress.h"
#include "trainer/device/pages.h"
#include "trainer/plan/limits.h"
#include "trainer/plan/offload_folder.h"

namespace ballast {
namespace {

constexpr int64_t request_bytes = int64_t{2} << 20;
constexpr int most_requests = 32;  // that are with the disk at once

}  // namespace

ScratchFile::ScratchFile(const fs::path& folder, int64_t size)
    : folder_(folder), descriptor_(open_scratch_file(folder)) {
  const auto require = [&](int error, std::string_view action, std::string_view remedy) {
    if (error == 0) return;
    release();
    throw Error(ExitStatus::does_not_fit,
                fmt::format("Can't {} {} of state in offload.folder, {}, on {}: {}. {}", action, format_bytes(size),
                            text_of(folder), host_name(), std::strerror(error), remedy));
  };
  // A file system that can't reserve room, such as ZFS, shows a full disk only at a write.
  int error = fallocate(descriptor_, 0, 0, size) == 0 ? 0 : errno;
  if (error == EOPNOTSUPP) error = ftruncate(descriptor_, size) == 0 ? 0 : errno;
  require(error, "make room for", "Free some space there, or choose another folder.");
  require(-io_setup(most_requests, &requests_), "queue requests for", "Raise the system's fs.aio-max-nr.");
  void* start = mmap(nullptr, static_cast<size_t>(size), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start == MAP_FAILED ? errno : 0, "give addresses to", "Check `ulimit -v`.");
  addresses_ = {static_cast<std::byte*>(start), static_cast<size_t>(size)};
}

ScratchFile::~ScratchFile() { release(); }

void ScratchFile::release() noexcept {
  if (requests_ != nullptr) io_destroy(requests_);  // which waits for any request that an error left behind
  if (!addresses_.empty()) munmap(addresses_.data(), addresses_.size());
  close(descriptor_);
}

// `result` is a count of bytes, or a negated errno.
void ScratchFile::require_whole(bool writes, int64_t result, int64_t wanted) const {
  ++activity.work;
  if (result == wanted) return;
  throw Failure(
      "Can't {} the offloaded state in offload.folder, {}, on {}: {}. That state is only scratch, and every checkpoint "
      "is as it was. Mend the disk or choose another folder, and run the same command to resume.",
      writes ? "write" : "read", text_of(folder_), host_name(),
      result < 0 ? std::strerror(static_cast<int>(-result))
                 : "the disk took only a part of a request, and may be full");
}

void ScratchFile::run(std::span<const Transfer> transfers) const {
  std::vector<iocb> all;
  for (const auto& [from, to] : transfers) {
    const bool writes = lies_within(to, addresses_);
    std::byte* memory = writes ? const_cast<std::byte*>(from.data()) : to.data();
    const int64_t offset = (writes ? to.data() : from.data()) - addresses_.data();
    const int64_t size = round_up(std::ssize(from), page_bytes);
    for (int64_t done = 0; done < size; done += request_bytes)
      (writes ? io_prep_pwrite : io_prep_pread)(&all.emplace_back(), descriptor_, memory + done,
                                                std::min(request_bytes, size - done), offset + done);
  }
  const auto is_write = [](const iocb& request) { return request.aio_lio_opcode == IO_CMD_PWRITE; };
  std::array<io_event, most_requests> events{};
  for (int64_t started = 0, finished = 0; finished < std::ssize(all);) {
    for (; started < std::min(std::ssize(all), finished + most_requests); ++started) {
      iocb* request = &all[started];
      require_whole(is_write(*request), io_submit(requests_, 1, &request), 1);
    }
    const int count = io_getevents(requests_, 1, most_requests, events.data(), nullptr);
    if (count == -EINTR) continue;
    if (count < 0) require_whole(is_write(all[finished]), count, 0);
    for (const io_event& event : std::span(events).first(count))
      require_whole(is_write(*event.obj), static_cast<int64_t>(event.res), static_cast<int64_t>(event.obj->u.c.nbytes));
    finished += count;
  }
}

void ScratchFile::move_pages(bool writes, int64_t offset, Bytes pages) const {
  const ssize_t result = writes ? pwrite(descriptor_, pages.data(), pages.size(), offset)
                                : pread(descriptor_, pages.data(), pages.size(), offset);
  require_whole(writes, result < 0 ? -errno : result, std::ssize(pages));
}

ConstBytes ScratchFile::read(ConstBytes from, Bytes pages) const {
  const int64_t offset = from.data() - addresses_.data();
  const int64_t skipped = offset % page_bytes;
  move_pages(false, offset - skipped, slice(pages, 0, round_up(skipped + std::ssize(from), page_bytes)));
  return slice(pages, skipped, std::ssize(from));
}

void ScratchFile::write(ConstBytes from, Bytes to, Bytes pages) const {
  const int64_t offset = to.data() - addresses_.data();
  const int64_t skipped = offset % page_bytes;
  const int64_t end = skipped + std::ssize(from);
  pages = slice(pages, 0, round_up(end, page_bytes));
  if (skipped > 0) move_pages(false, offset - skipped, pages.first(page_bytes));
  if (end % page_bytes > 0) move_pages(false, offset - skipped + end - end % page_bytes, pages.last(page_bytes));
  std::ranges::copy(from, pages.begin() + skipped);
  move_pages(true, offset - skipped, pages);
}

}  // namespace ballast
