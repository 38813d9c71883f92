#include "trainer/device/memory.h"

#include <algorithm>

#include "trainer/device/pages.h"

namespace ballast {

Memory::Memory(Device& device, const BufferList& list, Buffer staging, const fs::path& disk_folder) : device_(device) {
  if (const int64_t bytes = list.arena_bytes(Place::disk); bytes > 0) {
    disk_ = std::make_shared<ScratchFile>(disk_folder, bytes);
    arenas_[static_cast<size_t>(Place::disk)] = disk_->addresses();
  }
  for (const Place place : memory_places)
    arenas_[static_cast<size_t>(place)] = device.allocate(place, list.arena_bytes(place));
  staging_ = at(staging, 0);
}

Bytes Memory::at(const Buffer& buffer, int64_t index) const {
  if (buffer.bytes == 0) return {};
  const Bytes all = slice(arenas_[static_cast<size_t>(buffer.place)], buffer.offset, buffer.stride() * buffer.count);
  return slice(all, index * buffer.stride(), buffer.bytes);
}

bool Memory::on_device(ConstBytes bytes) const {
  return lies_within(bytes, arenas_[static_cast<size_t>(Place::device)]);
}

bool Memory::on_disk(ConstBytes bytes) const {
  return disk_ && !bytes.empty() && lies_within(bytes, disk_->addresses());
}

void Memory::copy_and_wait(ConstBytes from, Bytes to) {
  device_.copy(Stream::compute, from, to);
  device_.synchronize(device_.record(Stream::compute));
}

void Memory::write(ConstBytes from, Bytes to) {
  for (int64_t first = 0; first < std::ssize(from); first += staging_bytes) {
    const int64_t size = std::min(staging_bytes, std::ssize(from) - first);
    const Bytes target = slice(to, first, size);
    const Bytes landing = on_device(target) ? slice(staging_, 0, size) : target;
    device_.note_direct_access({landing, true});
    if (on_disk(target)) {
      disk_->write(slice(from, first, size), target, staging_);
      continue;
    }
    std::ranges::copy(slice(from, first, size), landing.begin());
    if (on_device(target)) copy_and_wait(landing, target);
  }
}

ConstBytes Memory::view(ConstBytes from) {
  if (on_device(from)) {
    copy_and_wait(from, staging_);
    from = staging_.first(from.size());
  }
  device_.note_direct_access({from, false});
  return on_disk(from) ? disk_->read(from, staging_) : from;
}

ConstBytes Memory::fetch(ConstBytes from, const Buffer& staging) const {
  if (on_disk(from)) return disk_->read(from, at(staging, 0));
  return on_device(from) ? device_.fetch(from, at(staging, 0)) : from;
}

void Memory::read(ConstBytes from, Bytes to) {
  for (int64_t first = 0; first < std::ssize(from); first += staging_bytes) {
    const int64_t size = std::min(staging_bytes, std::ssize(from) - first);
    std::ranges::copy(view(slice(from, first, size)), slice(to, first, size).begin());
  }
}

}  // namespace ballast
