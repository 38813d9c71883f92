#include <nccl.h>

#include <cstring>

#include "io/error.h"
#include "trainer/comm/collectives.h"
#include "trainer/cuda/runtime.h"
#include "trainer/device/gpus.h"
#include "trainer/device/polling.h"

namespace ballast {
namespace {

// In 2.26, a communicator that doesn't block could hang. cmake/libtorch.cmake asks for the same version.
constexpr int oldest_version = 22700;

void check(ncclResult_t status, ncclComm_t ranks) {
  if (status != ncclSuccess && status != ncclInProgress)
    throw Failure("NCCL failed: {}. {} NCCL_DEBUG=INFO says more, and `ballast doctor` checks the network.",
                  ncclGetErrorString(status), ncclGetLastError(ranks));
}

// The group's first rank makes the id, and MPI carries it to the others.
ncclUniqueId agree_on_id(const World& world, const Group& group) {
  ncclUniqueId id{};
  int version = 0;
  world.agree([&] {
    check(ncclGetVersion(&version), nullptr);
    if (group.index == 0 && group.size > 1) check(ncclGetUniqueId(&id), nullptr);
  });
  const std::string first_version = world.broadcast(std::to_string(version));
  world.agree([&] {
    if (version < oldest_version)
      throw InputError("{} is loaded, and Ballast needs NCCL 2.27 or later for several GPUs. Load a newer one.",
                       gpu_library_versions());
    if (std::to_string(version) != first_version)
      throw InputError("NCCL is {} here, and {} on rank 0. Load the same on all hosts.", version, first_version);
  });
  const std::vector<std::string> ids = world.all_gather({reinterpret_cast<const char*>(&id), sizeof id});
  std::memcpy(&id, ids[group.first_rank].data(), sizeof id);
  return id;
}

}  // namespace

// A communicator that doesn't block, so that the host never waits inside NCCL for a peer that has died.
class GpuLink {
 public:
  GpuLink(const ncclUniqueId& id, const Group& group) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    finish(ncclCommInitRankConfig(&ranks_, group.size, id, group.index, &config));
  }
  GpuLink(const GpuLink&) = delete;
  GpuLink& operator=(const GpuLink&) = delete;

  // After an error the peers may never come, and even ncclCommAbort can hang, so that is left to the exit.
  ~GpuLink() {
    if (std::uncaught_exceptions() > 0) return;
    ncclResult_t status = ncclCommFinalize(ranks_);
    poll_until([&] { return status != ncclInProgress || ncclCommGetAsyncError(ranks_, &status) != ncclSuccess; });
    if (status == ncclSuccess) ncclCommDestroy(ranks_);
  }

  ncclComm_t ranks() const { return ranks_; }

  bool is_idle() const {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(ranks_, &state), ranks_);
    check(state, ranks_);
    return state == ncclSuccess;
  }

  // Until NCCL is idle, its kernels may not be on the stream yet, and an event would pass too soon.
  void finish(ncclResult_t status) const {
    check(status, ranks_);
    poll_until([&] { return is_idle(); });
  }

 private:
  ncclComm_t ranks_ = nullptr;
};

namespace {

class Nccl final : public Collectives {
 public:
  Nccl(std::shared_ptr<GpuLink> link, cuda::CudaDevice& device)
      : link_(std::move(link)), ranks_(link_->ranks()), stream_(device.native(Stream::network)) {
    device.watch(poll_);
  }

  void together(const std::function<void()>& calls) override {
    check(ncclGroupStart(), ranks_);
    calls();
    link_->finish(ncclGroupEnd());
  }
  void all_gather(ConstBytes own, Bytes whole) override {
    check(ncclAllGather(own.data(), whole.data(), own.size(), ncclUint8, ranks_, stream_), ranks_);
  }
  void broadcast(Bytes range, int root) override {
    check(ncclBroadcast(range.data(), range.data(), range.size(), ncclUint8, root, ranks_, stream_), ranks_);
  }
  void reduce_scatter(std::span<float> whole, std::span<float> own) override {
    check(ncclReduceScatter(whole.data(), own.data(), own.size(), ncclFloat32, ncclSum, ranks_, stream_), ranks_);
  }
  void reduce(std::span<float> range, int root) override {
    check(ncclReduce(range.data(), range.data(), range.size(), ncclFloat32, ncclSum, root, ranks_, stream_), ranks_);
  }
  void all_reduce(std::span<float> whole) override {
    check(ncclAllReduce(whole.data(), whole.data(), whole.size(), ncclFloat32, ncclSum, ranks_, stream_), ranks_);
  }
  void exchange(std::span<const Trade> trades) override {
    for (const auto& [peer, outgoing, incoming] : trades) {
      if (!outgoing.empty())
        check(ncclSend(outgoing.data(), outgoing.size(), ncclUint8, peer, ranks_, stream_), ranks_);
      if (!incoming.empty())
        check(ncclRecv(incoming.data(), incoming.size(), ncclUint8, peer, ranks_, stream_), ranks_);
    }
  }

 private:
  std::shared_ptr<GpuLink> link_;
  ncclComm_t ranks_;
  cudaStream_t stream_;
  std::shared_ptr<const std::function<void()>> poll_ =
      std::make_shared<std::function<void()>>([link = link_.get()] { link->is_idle(); });
};

}  // namespace

std::shared_ptr<GpuLink> start_nccl(const World& world, const Group& group) {
  const ncclUniqueId id = agree_on_id(world, group);
  return group.size == 1 ? nullptr : std::make_shared<GpuLink>(id, group);
}

std::unique_ptr<Collectives> make_nccl(const std::shared_ptr<GpuLink>& link, Device& device) {
  return std::make_unique<Nccl>(link, dynamic_cast<cuda::CudaDevice&>(device));
}

}  // namespace ballast
