#pragma once

#include "trainer/comm/world.h"

namespace ballast {

// What NCCL offers, in place and on the network stream. Unlike a Communicator's, its ranges are all of one size.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // Runs `calls` as one of NCCL's groups. The other functions may be called only from within `calls`.
  virtual void together(const std::function<void()>& calls) = 0;
  virtual void all_gather(ConstBytes own, Bytes whole) = 0;
  virtual void broadcast(Bytes range, int root) = 0;
  virtual void reduce_scatter(std::span<float> whole, std::span<float> own) = 0;
  virtual void reduce(std::span<float> range, int root) = 0;
  virtual void all_reduce(std::span<float> whole) = 0;
  virtual void exchange(std::span<const Trade> trades) = 0;  // as sends and receives
};

// Collective over the world. Returns null for a group of one rank.
std::shared_ptr<GpuLink> start_nccl(const World& world, const Group& group);
std::unique_ptr<Collectives> make_nccl(const std::shared_ptr<GpuLink>& link, Device& device);

// Collective over the world.
std::unique_ptr<Communicator> make_mpi_communicator(const Group& group, Device& device, Bytes staging);

// For the simulated device: MPI, refusing what NCCL refuses.
std::unique_ptr<Collectives> make_nccl_stand_in(std::unique_ptr<Communicator> mpi);

}  // namespace ballast
