#include <algorithm>

#include "trainer/comm/collectives.h"

namespace ballast {
namespace {

class NcclStandIn final : public Collectives {
 public:
  explicit NcclStandIn(std::unique_ptr<Communicator> mpi) : mpi_(std::move(mpi)), group_(mpi_->group()) {}

  void together(const std::function<void()>& calls) override {
    grouped_ = true;
    calls();
    grouped_ = false;
  }
  void all_gather(ConstBytes own, Bytes whole) override {
    mpi_->gather(whole, equal_edges<const std::byte>(whole, own));
  }
  void broadcast(Bytes range, int root) override { mpi_->gather(range, all_with(root, std::ssize(range))); }
  void reduce_scatter(std::span<float> whole, std::span<float> own) override {
    mpi_->reduce(whole, equal_edges(whole, own));
  }
  void reduce(std::span<float> range, int root) override { mpi_->reduce(range, all_with(root, std::ssize(range))); }
  void all_reduce(std::span<float> whole) override {
    require(true);
    mpi_->all_reduce(whole);
  }
  void exchange(std::span<const Trade> trades) override {
    require(std::ranges::all_of(trades, [&](const Trade& it) { return it.peer >= 0 && it.peer < group_.size; }));
    mpi_->exchange({trades.begin(), trades.end()});
  }

 private:
  void require(bool allowed) const {
    if (!allowed || !grouped_)
      throw Failure("NCCL's stand-in got a call that NCCL refuses, which is a bug in Ballast.");
  }

  // NCCL works in place only if a rank's own range is where its rank puts it.
  template <typename T>
  std::vector<int64_t> equal_edges(std::span<T> whole, std::span<T> own) const {
    require(whole.size() == own.size() * group_.size && own.data() == whole.data() + own.size() * group_.index);
    std::vector<int64_t> edges;
    for (int rank = 0; rank <= group_.size; ++rank) edges.push_back(rank * std::ssize(own));
    return edges;
  }

  std::vector<int64_t> all_with(int root, int64_t count) const {
    require(root >= 0 && root < group_.size && count > 0);
    std::vector<int64_t> edges(group_.size + 1, count);
    std::fill_n(edges.begin(), root + 1, 0);
    return edges;
  }

  std::unique_ptr<Communicator> mpi_;
  Group group_;
  bool grouped_ = false;
};

}  // namespace

std::unique_ptr<Collectives> make_nccl_stand_in(std::unique_ptr<Communicator> mpi) {
  return std::make_unique<NcclStandIn>(std::move(mpi));
}

}  // namespace ballast
