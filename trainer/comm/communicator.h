#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "trainer/kernels/matrix.h"

namespace ballast {

// Some of the job's ranks, as one of them sees them.
struct Group {
  int first_rank;  // in the world
  int index;       // its own place
  int size;
  bool is_world = true;
};

// What a rank sends to another, and receives from it. Either may be empty.
struct Trade {
  int peer;  // its place in the group
  ConstBytes outgoing;
  Bytes incoming;
};

// Collectives over a group of ranks, in place on a device's memory, queued on its network stream. Rank i of the group
// owns the elements from edges[i] to edges[i + 1]. Every rank makes the same calls in the same order.
class Communicator {
 public:
  explicit Communicator(const Group& group) : group_(group) {}
  virtual ~Communicator() = default;

  const Group& group() const { return group_; }

  // Each rank gets every range.
  virtual void gather(Bytes whole, std::vector<int64_t> edges) = 0;
  // Each rank's own range gets the sum over the ranks. The rest is left undefined.
  virtual void reduce(std::span<float> whole, std::vector<int64_t> edges) = 0;
  // Each rank gets the same sum.
  virtual void all_reduce(std::span<float> whole) = 0;
  // Only the ranks that trade with each other make this call. A rank doesn't trade with itself.
  virtual void exchange(std::vector<Trade> trades) = 0;

 private:
  Group group_;
};

class Device;
class GpuLink;  // one of NCCL's communicators, which has been started

// Collective over the world. A GPU uses the group's `link`. Other devices use `staging`, which is host memory that all
// of a device's communicators share.
std::unique_ptr<Communicator> make_communicator(const Group& group, Device& device, Bytes staging,
                                                const std::shared_ptr<GpuLink>& link);

}  // namespace ballast
