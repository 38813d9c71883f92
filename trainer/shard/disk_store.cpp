#include "trainer/shard/disk_store.h"

namespace ballast {

DiskQueue::DiskQueue(Device& device, const Memory& memory)
    : device_(device), memory_(memory), worker_(memory.disk() != nullptr ? std::make_shared<Worker>() : nullptr) {}

DiskQueue::Ticket DiskQueue::start(Transfers transfers) {
  Ticket ticket{++started_};
  for (const auto& [from, to] : transfers) {
    ticket.accesses.insert(ticket.accesses.end(), {{from, false}, {to, true}});
    if (memory_.on_disk(to)) latest_writes_[to.data()] = ticket.number;
  }
  // After an error, a GPU's host stream may outlive this queue and the file.
  device_.submit(Stream::host, ticket.accesses,
                 [worker = std::weak_ptr(worker_), file = memory_.disk(), transfers = std::move(transfers)] {
                   if (const auto alive = worker.lock()) alive->push([=] { file->run(transfers); });
                 });
  return ticket;
}

void DiskQueue::finish(const Ticket& ticket) {
  if (ticket.number == 0) return;
  device_.submit(Stream::host, ticket.accesses, [worker = std::weak_ptr(worker_), number = ticket.number] {
    if (const auto alive = worker.lock()) alive->wait_for(number);
  });
}

bool DiskQueue::is_outdated(const Ticket& ticket, ConstBytes on_disk) const {
  const auto found = latest_writes_.find(on_disk.data());
  return found != latest_writes_.end() && found->second > ticket.number;
}

Passage::Passage(Device& device, const Memory& memory, DiskQueue& queue, const Buffer& windows)
    : device_(device), memory_(memory), queue_(queue), windows_{{{memory.at(windows, 0)}, {memory.at(windows, 1)}}} {}

Passage::Window* Passage::holder_of(ConstBytes kept) {
  for (Window& it : windows_)
    if (it.holds.data() == kept.data() && it.holds.size() == kept.size() && !queue_.is_outdated(it.ticket, kept))
      return &it;
  return nullptr;
}

void Passage::wait_for_device(const Window& window) { device_.wait(Stream::host, window.copied); }

void Passage::start_reading(Window& window, ConstBytes kept) {
  wait_for_device(window);
  window.holds = kept;
  window.ticket = queue_.start({{kept, slice(window.memory, 0, std::ssize(kept))}});
}

void Passage::read_ahead(const std::byte* loaded) {
  successors_[last_loads_] = loaded;
  last_loads_ = {last_loads_.second, loaded};
  const auto next = successors_.find(last_loads_);
  has_read_ahead_ = next != successors_.end();
  if (!has_read_ahead_) return;
  if (const ConstBytes wanted = latest_extents_.at(next->second); holder_of(wanted) == nullptr)
    start_reading(other_than(latest_), wanted);
}

void Passage::load(Stream stream, ConstBytes kept, Bytes on_device) {
  if (!memory_.on_disk(kept)) {
    device_.copy(stream, kept, on_device);
    return;
  }
  latest_extents_[kept.data()] = kept;
  if (holder_of(kept) == nullptr) start_reading(other_than(latest_), kept);
  Window& window = *(latest_ = holder_of(kept));
  // The next read starts first, so that the disk is never idle.
  read_ahead(kept.data());
  queue_.finish(std::exchange(window.ticket, {window.ticket.number}));
  device_.follow(stream, Stream::host);
  device_.copy(stream, window.memory.first(kept.size()), on_device);
  window.copied = device_.record(stream);
}

void Passage::store(Stream stream, ConstBytes on_device, Bytes kept, const HostWork& on_arrival) {
  const bool to_disk = memory_.on_disk(kept);
  produce(kept, [&](Bytes landing) {
    if (to_disk) device_.follow(stream, Stream::host);
    device_.copy(stream, on_device, landing);
    if (to_disk || on_arrival) device_.follow(Stream::host, stream);
    if (on_arrival) on_arrival(landing);
  });
}

void Passage::produce(Bytes kept, const HostWork& fill) {
  if (!memory_.on_disk(kept)) {
    fill(kept);
    return;
  }
  Window& window = std::exchange(has_read_ahead_, false) ? *latest_ : other_than(latest_);
  latest_ = &window;
  window.holds = latest_extents_[kept.data()] = kept;
  wait_for_device(window);
  queue_.finish(window.ticket);
  const Bytes landing = slice(window.memory, 0, std::ssize(kept));
  fill(landing);
  window.ticket = queue_.start({{landing, kept}});
}

}  // namespace ballast
