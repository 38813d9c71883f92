// The device's memory, pinned memory, and copies. New memory is full of NaN, and no address is used twice.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "tests/stand_ins/cuda/gpu.h"
#include "trainer/device/pages.h"
#include "trainer/plan/limits.h"

namespace ballast::stand_in {
namespace {

constexpr int64_t documented_alignment = 256;
// CUDA takes this much from pageable memory without waiting for the stream.
constexpr size_t unpinned_bytes = 64 << 10;

class Regions {
 public:
  void add(Bytes region) { regions_[region.data()] = region; }
  Bytes remove(const void* start) {
    const auto found = regions_.extract(static_cast<const std::byte*>(start));
    return found ? found.mapped() : Bytes();
  }
  bool holds(ConstBytes bytes) const { return lies_within(bytes, last_before_the_end_of(bytes)); }
  bool meets(ConstBytes bytes) const { return std::to_address(last_before_the_end_of(bytes).end()) > bytes.data(); }

 private:
  Bytes last_before_the_end_of(ConstBytes bytes) const {
    const auto after = regions_.lower_bound(bytes.data() + bytes.size());
    return after == regions_.begin() ? Bytes() : std::prev(after)->second;
  }

  std::map<const std::byte*, Bytes> regions_;
};

Regions allocations, pinned;
int64_t taken_bytes = 0;
size_t used_space = 0;
int depth = 0;

}  // namespace

Bytes device_space() {
  constexpr size_t size = size_t{64} << 30;
  static const Bytes space = [] {
    void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(start != MAP_FAILED, "the host has no addresses for the device's memory");
    madvise(start, size, MADV_HUGEPAGE);  // whose protection is quicker to change
    return Bytes(static_cast<std::byte*>(start), size);
  }();
  return space;
}

bool reserve(int64_t bytes) {
  if (taken_bytes + bytes > own_gpu().total_bytes) return false;
  taken_bytes += bytes;
  tally("peak bytes") = std::max(tally("peak bytes"), taken_bytes);
  return true;
}

bool is_on_device(ConstBytes bytes) { return allocations.holds(bytes); }

void with_memory_open(const std::function<void()>& work) {
  // LibTorch's operators may allocate, which opens the memory again, and may throw.
  struct Opened {
    Opened() { protect(depth++ == 0, PROT_READ | PROT_WRITE); }
    ~Opened() { protect(--depth == 0, PROT_NONE); }
    static void protect(bool changes, int access) {
      if (changes) mprotect(device_space().data(), device_space().size(), access);
    }
  } const opened;
  work();
}

}  // namespace ballast::stand_in

using namespace ballast;
using namespace ballast::stand_in;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto lock = enter();
  *total = own_gpu().total_bytes;
  *free = own_gpu().total_bytes - taken_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, size_t size) {
  const auto lock = enter();
  const auto rounded = static_cast<size_t>(round_up(static_cast<int64_t>(size), documented_alignment));
  if (rounded + 2 * page_bytes > device_space().size() - used_space || !reserve(static_cast<int64_t>(rounded)))
    return cudaErrorMemoryAllocation;
  const Bytes memory = device_space().subspan(used_space + documented_alignment, rounded);
  used_space += (rounded / page_bytes + 2) * page_bytes;
  allocations.add(memory);
  with_memory_open([&] { std::ranges::fill(memory, std::byte{0xFF}); });
  *start = memory.data();
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  cudaDeviceSynchronize();
  const auto lock = enter();
  const Bytes memory = allocations.remove(start);
  require(memory.data() != nullptr, "cudaFree gets an address that cudaMalloc didn't give");
  reserve(-std::ssize(memory));
  madvise(memory.data() - documented_alignment, memory.size(), MADV_DONTNEED);
  return cudaSuccess;
}

// Some drivers refuse one large registration. PIN_MIB is the largest that this one takes.
cudaError_t cudaHostRegister(void* start, size_t size, unsigned /*flags*/) {
  const auto lock = enter();
  const Bytes memory(static_cast<std::byte*>(start), size);
  if (memory.empty() || std::ssize(memory) > setting("PIN_MIB", 1024) * mebibyte) return cudaErrorInvalidValue;
  if (pinned.meets(memory)) return cudaErrorHostMemoryAlreadyRegistered;
  pinned.add(memory);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  const auto lock = enter();
  return pinned.remove(start).empty() ? cudaErrorHostMemoryNotRegistered : cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  auto lock = enter();
  const ConstBytes source(static_cast<const std::byte*>(from), size);
  const Bytes target(static_cast<std::byte*>(to), size);
  const auto is_pageable = [](ConstBytes side) { return !allocations.holds(side) && !pinned.holds(side); };
  for (const ConstBytes side : {source, ConstBytes(target)})
    if (is_pageable(side) && (pinned.meets(side) || lies_within(side.first(1), device_space())))
      return cudaErrorInvalidValue;  // it runs past the end of an allocation or a registration
  const bool is_upload = !is_on_device(source) && is_on_device(target);
  const bool is_download = is_on_device(source) && !is_on_device(target);
  const bool has_its_kind = kind == cudaMemcpyDefault || (kind == cudaMemcpyHostToDevice && is_upload) ||
                            (kind == cudaMemcpyDeviceToHost && is_download);
  if (!has_its_kind) return cudaErrorInvalidValue;
  require(source.data() + size <= target.data() || target.data() + size <= source.data(), "a copy overlaps itself");

  // Pageable memory is read before the call returns, or is written before it returns.
  std::vector<std::byte> staged;
  if (is_pageable(source)) staged.assign(source.begin(), source.end());
  const bool waits = is_pageable(target);
  if (waits || staged.size() > unpinned_bytes) ++tally("copies that wait for pageable memory");
  enqueue(stream, [source, target, waits, staged = std::move(staged)] {
    if (staged.empty()) touch({source, false});
    if (!waits) touch({target, true});
    with_memory_open(
        [&] { std::memcpy(target.data(), staged.empty() ? source.data() : staged.data(), target.size()); });
  });
  lock.unlock();
  return waits ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  const auto lock = enter();
  const Bytes target(static_cast<std::byte*>(to), size);
  if (!is_on_device(target)) return cudaErrorInvalidValue;
  enqueue(stream, [target, value] {
    touch({target, true});
    with_memory_open([&] { std::memset(target.data(), value, target.size()); });
  });
  return cudaSuccess;
}
