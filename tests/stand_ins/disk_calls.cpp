#include "tests/stand_ins/disk_calls.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/aio_abi.h>

#include <cerrno>
#include <string>

namespace ballast::test {
namespace {

std::filesystem::path path_of(int descriptor) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
}

template <typename Result, typename... Arguments>
Result pass_on(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

template <typename Result = int, typename... Arguments>
Result ask(const DiskCall& call, const char* name, Arguments... arguments) {
  const std::optional<int> error = intercept(call);
  if (!error) return pass_on<Result>(name, arguments...);
  errno = *error;
  return *error == 0 ? 0 : -1;
}

}  // namespace

// Labels give them the C library's names without clashing with its declarations.
int on_open(const char* path, int flags, mode_t mode) __asm__("open");
int on_mkdir(const char* path, mode_t mode) __asm__("mkdir");
ssize_t on_write(int descriptor, const void* bytes, size_t count) __asm__("write");
int on_ftruncate(int descriptor, off_t size) __asm__("ftruncate");
int on_fsync(int descriptor) __asm__("fsync");
int on_fadvise(int descriptor, off_t offset, off_t count, int advice) __asm__("posix_fadvise");
int on_rename(const char* from, const char* to) __asm__("rename");
int on_remove(const char* path) __asm__("remove");
int on_unlink(const char* path) __asm__("unlink");
int on_unlinkat(int folder, const char* name, int flags) __asm__("unlinkat");
int on_fallocate(int descriptor, int mode, off_t offset, off_t count) __asm__("fallocate");
ssize_t on_pread(int descriptor, void* bytes, size_t count, off_t offset) __asm__("pread");
int on_io_submit(void* context, long count, iocb** requests) __asm__("io_submit");

int on_fallocate(int descriptor, int mode, off_t offset, off_t count) {
  return ask({"reserve", path_of(descriptor)}, "fallocate", descriptor, mode, offset, count);
}

ssize_t on_pread(int descriptor, void* bytes, size_t count, off_t offset) {
  if ((fcntl(descriptor, F_GETFL) & O_DIRECT) == 0) return pass_on<ssize_t>("pread", descriptor, bytes, count, offset);
  return ask<ssize_t>({"fetch", path_of(descriptor)}, "pread", descriptor, bytes, count, offset);
}

// libaio returns a negated errno.
int on_io_submit(void* context, long count, iocb** requests) {
  const iocb& first = **requests;
  const std::optional<int> error = intercept(
      {first.aio_lio_opcode == IOCB_CMD_PWRITE ? "write" : "read", path_of(static_cast<int>(first.aio_fildes))});
  return error ? -*error : pass_on<int>("io_submit", context, count, requests);
}

int on_open(const char* path, int flags, mode_t mode) {
  if ((flags & O_CREAT) == 0) return pass_on<int>("open", path, flags, mode);
  return ask({"create", path}, "open", path, flags, mode);
}

int on_mkdir(const char* path, mode_t mode) { return ask({"create", path}, "mkdir", path, mode); }

ssize_t on_write(int descriptor, const void* bytes, size_t count) {
  return ask<ssize_t>({"write", path_of(descriptor)}, "write", descriptor, bytes, count);
}

int on_ftruncate(int descriptor, off_t size) {
  return ask({"write", path_of(descriptor)}, "ftruncate", descriptor, size);
}

int on_fadvise(int descriptor, off_t offset, off_t count, int advice) {
  const std::optional<int> error =
      advice == POSIX_FADV_DONTNEED ? intercept({"drop", path_of(descriptor)}) : std::nullopt;
  return error ? *error : pass_on<int>("posix_fadvise", descriptor, offset, count, advice);
}

int on_fsync(int descriptor) { return ask({"sync", path_of(descriptor)}, "fsync", descriptor); }
int on_rename(const char* from, const char* to) { return ask({"rename", from}, "rename", from, to); }
int on_remove(const char* path) { return ask({"delete", path}, "remove", path); }
int on_unlink(const char* path) { return ask({"delete", path}, "unlink", path); }

int on_unlinkat(int folder, const char* name, int flags) {
  return ask({"delete", path_of(folder) / name}, "unlinkat", folder, name, flags);
}

}  // namespace ballast::test
