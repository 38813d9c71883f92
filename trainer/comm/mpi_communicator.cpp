// Collectives as rounds of pairwise exchanges. Unlike MPI's own, they take ranges of any size in place, allocate
// nothing, and add in an order that is the same on every run.
#include <array>

#include "trainer/comm/collectives.h"
#include "trainer/comm/mpi_wait.h"
#include "trainer/kernels/vector_math.h"

namespace ballast {
namespace {

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(const Group& group, Device& device, Bytes staging)
      : Communicator(group), device_(device), staging_(staging), rank_(group.index), size_(group.size) {
    MPI_Comm_split(MPI_COMM_WORLD, group.first_rank, group.index, &ranks_);
  }
  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;
  ~MpiCommunicator() override { MPI_Comm_free(&ranks_); }

  void gather(Bytes whole, std::vector<int64_t> edges) override {
    queue(whole, [=, this] { gather_now(whole, edges, 1); });
  }

  void reduce(std::span<float> whole, std::vector<int64_t> edges) override {
    queue(std::as_bytes(whole), [=, this] { reduce_now(std::as_writable_bytes(whole), edges); });
  }

  void all_reduce(std::span<float> whole) override {
    std::vector<int64_t> edges;
    for (int rank = 0; rank <= size_; ++rank) edges.push_back(std::ssize(whole) * rank / size_);
    queue(std::as_bytes(whole), [=, this] {
      reduce_now(std::as_writable_bytes(whole), edges);
      gather_now(std::as_writable_bytes(whole), edges, sizeof(float));
    });
  }

  void exchange(std::vector<Trade> trades) override {
    std::vector<Access> accesses;
    for (const Trade& it : trades) accesses.insert(accesses.end(), {{it.outgoing, false}, {it.incoming, true}});
    device_.submit(Stream::network, std::move(accesses), [this, trades = std::move(trades)] { exchange_now(trades); });
  }

 private:
  static constexpr size_t largest_message = size_t{1} << 30;  // MPI counts in int

  static bool are_done(std::span<MPI_Request> requests) {
    int done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    return done != 0;
  }

  static void spin_until_done(std::span<MPI_Request> requests) {
    for (int polls = 1; !are_done(requests); ++polls)
      if (polls % 256 == 0) std::this_thread::yield();  // the peer may need this very core
  }

  // Empty messages go first, so that the wait for a peer that is still computing doesn't spin.
  void exchange_now(const std::vector<Trade>& trades) const {
    constexpr int tag = 1;
    std::vector<MPI_Request> requests;
    for (const Trade& it : trades) {
      if (it.outgoing.empty() && it.incoming.empty()) continue;
      MPI_Irecv(nullptr, 0, MPI_BYTE, it.peer, tag, ranks_, &requests.emplace_back());
      MPI_Isend(nullptr, 0, MPI_BYTE, it.peer, tag, ranks_, &requests.emplace_back());
    }
    poll_until([&] { return are_done(requests); });
    const auto post = [&](auto call, auto bytes, int peer) {
      for (size_t first = 0; first < bytes.size(); first += largest_message)
        call(&bytes[first], static_cast<int>(std::min(largest_message, bytes.size() - first)), MPI_BYTE, peer, tag,
             ranks_, &requests.emplace_back());
    };
    for (const Trade& it : trades) post(MPI_Irecv, it.incoming, it.peer);
    for (const Trade& it : trades) post(MPI_Isend, it.outgoing, it.peer);
    spin_until_done(requests);
  }

  void queue(ConstBytes whole, std::function<void()> work) {
    if (size_ == 1) return;
    device_.submit(Stream::network, {{whole, true}}, [this, work = std::move(work)] {
      meet(ranks_);
      work();
    });
  }

  int neighbour(int distance) const { return (rank_ + size_ + distance) % size_; }

  static Bytes range_of(Bytes whole, const std::vector<int64_t>& edges, int rank, int64_t element_bytes) {
    return slice(whole, edges[rank] * element_bytes, (edges[rank + 1] - edges[rank]) * element_bytes);
  }

  static Bytes piece_of(Bytes range, size_t first, size_t most) {
    return first < range.size() ? range.subspan(first, std::min(most, range.size() - first)) : Bytes();
  }

  void gather_now(Bytes whole, const std::vector<int64_t>& edges, int64_t element_bytes) const {
    const Bytes own = range_of(whole, edges, rank_, element_bytes);
    for (int distance = 1; distance < size_; ++distance) {
      const Bytes theirs = range_of(whole, edges, neighbour(-distance), element_bytes);
      for (size_t first = 0; first < std::max(own.size(), theirs.size()); first += largest_message)
        pass_on(piece_of(own, first, largest_message), piece_of(theirs, first, largest_message), distance);
    }
  }

  void reduce_now(Bytes whole, const std::vector<int64_t>& edges) const {
    const Bytes own = range_of(whole, edges, rank_, sizeof(float));
    for (int distance = 1; distance < size_; ++distance) {
      const Bytes theirs = range_of(whole, edges, neighbour(distance), sizeof(float));
      for (size_t first = 0; first < std::max(own.size(), theirs.size()); first += staging_.size()) {
        const auto sums = as_span<float>(piece_of(own, first, staging_.size()));
        pass_on(piece_of(theirs, first, staging_.size()), staging_.first(sums.size_bytes()), distance);
        vector::add_scaled(as_span<float>(staging_).data(), 1, sums.data(), std::ssize(sums));
      }
    }
  }

  // Sends to the rank `distance` ahead, and receives from the one as far behind. Nothing is sent for an empty piece.
  void pass_on(ConstBytes sent, Bytes received, int distance) const {
    std::array<MPI_Request, 2> requests{MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    if (!received.empty())
      MPI_Irecv(received.data(), static_cast<int>(received.size()), MPI_BYTE, neighbour(-distance), 0, ranks_,
                requests.data());
    if (!sent.empty())
      MPI_Isend(sent.data(), static_cast<int>(sent.size()), MPI_BYTE, neighbour(distance), 0, ranks_, &requests[1]);
    spin_until_done(requests);
  }

  Device& device_;
  Bytes staging_;
  MPI_Comm ranks_ = MPI_COMM_NULL;
  int rank_;
  int size_;
};

}  // namespace

std::unique_ptr<Communicator> make_mpi_communicator(const Group& group, Device& device, Bytes staging) {
  return std::make_unique<MpiCommunicator>(group, device, staging);
}

}  // namespace ballast
