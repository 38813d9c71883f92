#include <algorithm>

#include "io/activity.h"
#include "trainer/comm/collectives.h"

namespace ballast {
namespace {

// Equal ranges take the plain collectives. Unequal ones take a broadcast or a reduction for each owner, as one launch.
class GpuCommunicator final : public Communicator {
 public:
  GpuCommunicator(const Group& group, std::unique_ptr<Collectives> collectives)
      : Communicator(group), collectives_(std::move(collectives)) {}

  void gather(Bytes whole, std::vector<int64_t> edges) override {
    for_ranges(
        whole, edges, [&](Bytes all, Bytes own) { collectives_->all_gather(own, all); },
        [&](Bytes range, int owner) { collectives_->broadcast(range, owner); });
  }

  void reduce(std::span<float> whole, std::vector<int64_t> edges) override {
    for_ranges(
        whole, edges, [&](std::span<float> all, std::span<float> own) { collectives_->reduce_scatter(all, own); },
        [&](std::span<float> range, int owner) { collectives_->reduce(range, owner); });
  }

  void all_reduce(std::span<float> whole) override {
    if (group().size > 1 && !whole.empty()) collectives_->together([&] { collectives_->all_reduce(whole); });
  }

  void exchange(std::vector<Trade> trades) override {
    std::erase_if(trades, [](const Trade& it) { return it.outgoing.empty() && it.incoming.empty(); });
    if (!trades.empty()) collectives_->together([&] { collectives_->exchange(trades); });
  }

 private:
  template <typename T>
  void for_ranges(std::span<T> whole, const std::vector<int64_t>& edges, const auto& if_equal, const auto& for_each) {
    if (group().size == 1 || edges.back() == 0) return;
    const auto range_of = [&](int rank) { return slice(whole, edges[rank], edges[rank + 1] - edges[rank]); };
    const auto differs = [&](int64_t start, int64_t end) { return end - start != edges[1]; };
    collectives_->together([&] {
      if (std::ranges::adjacent_find(edges, differs) == edges.end()) {
        if_equal(slice(whole, 0, edges.back()), range_of(group().index));
        return;
      }
      for (int owner = 0; owner < group().size; ++owner)
        if (!range_of(owner).empty()) for_each(range_of(owner), owner);
    });
  }

  std::unique_ptr<Collectives> collectives_;  // a group of one rank needs none
};

// Counts the calls, so that a supervisor can tell which rank the others are waiting for.
class CountingCommunicator final : public Communicator {
 public:
  explicit CountingCommunicator(std::unique_ptr<Communicator> inner)
      : Communicator(inner->group()), inner_(std::move(inner)) {}

  void gather(Bytes whole, std::vector<int64_t> edges) override { counted().gather(whole, std::move(edges)); }
  void reduce(std::span<float> whole, std::vector<int64_t> edges) override {
    counted().reduce(whole, std::move(edges));
  }
  void all_reduce(std::span<float> whole) override { counted().all_reduce(whole); }
  // Ranks make different numbers of these, so their counts can't be compared.
  void exchange(std::vector<Trade> trades) override {
    ++activity.work;
    inner_->exchange(std::move(trades));
  }

 private:
  Communicator& counted() {
    ++(group().is_world ? activity.collectives : activity.node_collectives);
    return *inner_;
  }

  std::unique_ptr<Communicator> inner_;
};

std::unique_ptr<Communicator> communicator_for(const Group& group, Device& device, Bytes staging,
                                               const std::shared_ptr<GpuLink>& link) {
  if (device.kind() == DeviceKind::cuda)
    return std::make_unique<GpuCommunicator>(group, group.size == 1 ? nullptr : make_nccl(link, device));
  std::unique_ptr<Communicator> mpi = make_mpi_communicator(group, device, staging);
  if (device.kind() == DeviceKind::cpu) return mpi;
  return std::make_unique<GpuCommunicator>(group, make_nccl_stand_in(std::move(mpi)));
}

}  // namespace

Group World::group(int first_rank) const {
  const std::string own = std::to_string(first_rank);
  const std::vector<std::string> all = all_gather(own);
  const auto size = static_cast<int>(std::ranges::count(all, own));
  return {first_rank, static_cast<int>(std::count(all.begin(), all.begin() + rank_, own)), size, size == size_};
}

std::unique_ptr<Communicator> make_communicator(const Group& group, Device& device, Bytes staging,
                                                const std::shared_ptr<GpuLink>& link) {
  return std::make_unique<CountingCommunicator>(communicator_for(group, device, staging, link));
}

}  // namespace ballast
