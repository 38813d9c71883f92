// NCCL's communicators that don't block, over MPI. Before each collective the ranks compare their calls.
#include <mpi.h>
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "io/host.h"
#include "tests/stand_ins/cuda/gpu.h"
#include "trainer/comm/mpi_wait.h"

using namespace ballast;
using namespace ballast::stand_in;

namespace {

enum class Kind : int64_t { all_gather, broadcast, reduce_scatter, reduce, all_reduce };

// What all ranks must agree on.
struct Signature {
  Kind kind;
  int64_t count, type, root;

  bool operator==(const Signature&) const = default;
};

struct Call {
  Signature signature;
  ConstBytes from;
  Bytes to;
  cudaStream_t stream;
};

// A send, or a receive. Those of a group run together.
struct Message {
  int peer;
  bool is_sent;
  Bytes bytes;
  cudaStream_t stream;
};

std::string last_error;

}  // namespace

struct ncclComm {
  MPI_Comm ranks = MPI_COMM_NULL;
  int rank = 0;
  int size = 0;
  bool has_unlike_gpus = false;
  int polls_left = 0;             // until the latest call has finished
  std::vector<Call> pending;      // which are on no stream until then
  std::vector<Message> messages;  // likewise
  std::set<Kind> connected;
  std::set<int> peers;  // that have been sent to, or received from
  int64_t reserved_bytes = 0;
  bool is_finalized = false;
};

namespace {

int group_depth = 0;
ncclComm_t in_group = nullptr;

ncclResult_t refuse(ncclResult_t result, std::string reason) {
  last_error = std::move(reason);
  return result;
}

ncclResult_t start_working(ncclComm_t comm) {
  comm->polls_left = 3;
  return ncclInProgress;
}

// A communicator takes NCCL_MIB in all: a sixth at its start, and a sixth for each kind of collective. It connects a
// kind at its first use, unless it was told to connect all at the start.
ncclResult_t take_a_sixth(ncclComm_t comm) {
  const int64_t bytes = setting("NCCL_MIB", 600) * mebibyte / 6;
  if (!reserve(bytes)) return refuse(ncclUnhandledCudaError, "Cuda failure 'out of memory'.");
  comm->reserved_bytes += bytes;
  return ncclSuccess;
}

ncclResult_t connect(ncclComm_t comm, Kind kind) {
  return comm->connected.insert(kind).second ? take_a_sixth(comm) : ncclSuccess;
}

// The rank that made the id collects the others' places in MPI's world.
MPI_Comm join(int first, int size, int rank) {
  constexpr int tag = 4242;
  std::array<int, 2> places{rank};
  MPI_Comm_rank(MPI_COMM_WORLD, &places[1]);
  std::vector<int> members(size, first);
  if (places[1] == first) {
    require(rank == 0, "a rank other than the first made NCCL's id, which the stand-in doesn't serve");
    for (int other = 1; other < size; ++other) {
      MPI_Recv(places.data(), 2, MPI_INT, MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      members.at(places[0]) = places[1];
    }
    for (int other = 1; other < size; ++other)
      MPI_Send(members.data(), size, MPI_INT, members[other], tag, MPI_COMM_WORLD);
  } else {
    MPI_Send(places.data(), 2, MPI_INT, first, tag, MPI_COMM_WORLD);
    MPI_Recv(members.data(), size, MPI_INT, first, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  MPI_Group world = MPI_GROUP_NULL;
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Comm joined = MPI_COMM_NULL;
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  MPI_Group_incl(world, size, members.data(), &group);
  MPI_Comm_create_group(MPI_COMM_WORLD, group, tag, &joined);
  MPI_Group_free(&group);
  MPI_Group_free(&world);
  return joined;
}

template <typename T>
bool is_same_on_all(const ncclComm& comm, const T& own) {
  std::vector<T> all(comm.size);
  meet(comm.ranks);
  MPI_Allgather(&own, sizeof own, MPI_BYTE, all.data(), sizeof own, MPI_BYTE, comm.ranks);
  return std::ranges::count(all, own) == comm.size;
}

void exchange(const ncclComm& comm, const Signature& call, std::vector<std::byte>& from, std::vector<std::byte>& to) {
  require(is_same_on_all(comm, call), "the ranks' collectives don't match, which would hang or corrupt them");
  const auto count = static_cast<int>(call.count);
  const auto root = static_cast<int>(call.root);
  MPI_Datatype type = call.type == ncclFloat32 ? MPI_FLOAT : MPI_UINT8_T;
  if (call.kind == Kind::all_gather) MPI_Allgather(from.data(), count, type, to.data(), count, type, comm.ranks);
  if (call.kind == Kind::broadcast)
    MPI_Bcast((comm.rank == root ? to = from : to).data(), count, type, root, comm.ranks);
  if (call.kind == Kind::reduce_scatter)
    MPI_Reduce_scatter_block(from.data(), to.data(), count, type, MPI_SUM, comm.ranks);
  if (call.kind == Kind::reduce) MPI_Reduce(from.data(), to.data(), count, type, MPI_SUM, root, comm.ranks);
  if (call.kind == Kind::all_reduce) MPI_Allreduce(from.data(), to.data(), count, type, MPI_SUM, comm.ranks);
}

// With LOST_BYTES, a collective of at least that size loses its last number.
void run(const ncclComm& comm, const Call& call) {
  touch({call.from, false});
  touch({call.to, true});
  std::vector<std::byte> from;
  std::vector<std::byte> to(call.to.size());
  with_memory_open([&] { from.assign(call.from.begin(), call.from.end()); });
  api_mutex.unlock();  // the thread that saves may need the device before a peer can come
  exchange(comm, call.signature, from, to);
  api_mutex.lock();
  if (std::ssize(to) >= setting("LOST_BYTES", INT64_MAX)) std::ranges::fill(std::span(to).last(4), std::byte{0});
  with_memory_open([&] { std::ranges::copy(to, call.to.begin()); });
}

ncclResult_t add(ncclComm_t comm, Signature signature, const void* from, void* to, cudaStream_t stream) {
  const auto lock = enter();
  if (comm->polls_left > 0 || comm->is_finalized) return refuse(ncclInvalidUsage, "The communicator isn't ready.");
  if (signature.root < 0 || signature.root >= comm->size) return refuse(ncclInvalidUsage, "The root is invalid.");
  require(group_depth > 0 && (in_group == nullptr || in_group == comm), "the stand-in serves one communicator a group");

  const auto [kind, count, type, root] = signature;
  const size_t bytes = count * (type == ncclFloat32 ? sizeof(float) : 1);
  const bool reads = kind != Kind::broadcast || root == comm->rank;
  const bool writes = kind != Kind::reduce || root == comm->rank;
  const Call call{
      signature,
      {static_cast<const std::byte*>(from), reads ? bytes * (kind == Kind::reduce_scatter ? comm->size : 1) : 0},
      {static_cast<std::byte*>(to), writes ? bytes * (kind == Kind::all_gather ? comm->size : 1) : 0},
      stream};
  require((!reads || is_on_device(call.from)) && (!writes || is_on_device(call.to)),
          "a collective's memory isn't the device's");
  const ptrdiff_t apart = call.from.data() - call.to.data();
  const bool in_place =
      call.from.size() == call.to.size() ? apart == 0 : std::cmp_equal(std::abs(apart), comm->rank * bytes);
  require(in_place || !reads || !writes || apart >= std::ssize(call.to) || -apart >= std::ssize(call.from),
          "a collective's buffers overlap, but not in the place of its rank");
  in_group = comm;
  comm->pending.push_back(call);
  return connect(comm, kind);
}

void run(const ncclComm& comm, const std::vector<Message>& messages) {
  std::vector<std::vector<std::byte>> copies;
  for (const Message& it : messages) {
    touch({it.bytes, !it.is_sent});
    with_memory_open([&] { copies.emplace_back(it.bytes.begin(), it.bytes.end()); });
  }
  api_mutex.unlock();
  std::vector<MPI_Request> requests(messages.size());
  std::vector<MPI_Status> statuses(messages.size());
  for (size_t at = 0; at < messages.size(); ++at) {
    const auto post = [&](auto call) {
      call(copies[at].data(), static_cast<int>(copies[at].size()), MPI_BYTE, messages[at].peer, 0, comm.ranks,
           &requests[at]);
    };
    messages[at].is_sent ? post(MPI_Isend) : post(MPI_Irecv);
  }
  poll_until([&] {
    int done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, statuses.data());
    return done != 0;
  });
  api_mutex.lock();
  for (size_t at = 0; at < messages.size(); ++at) {
    if (messages[at].is_sent) continue;
    int count = 0;
    MPI_Get_count(&statuses[at], MPI_BYTE, &count);
    require(count == std::ssize(copies[at]), "a send and its receive differ in size, which would hang or corrupt them");
    with_memory_open([&] { std::ranges::copy(copies[at], messages[at].bytes.begin()); });
  }
}

// A peer is connected at its first message, whatever NCCL_RUNTIME_CONNECT says, and takes what it does on an H100.
ncclResult_t add(ncclComm_t comm, const Message& message, ncclDataType_t type) {
  const auto lock = enter();
  if (comm->polls_left > 0 || comm->is_finalized) return refuse(ncclInvalidUsage, "The communicator isn't ready.");
  if (message.peer < 0 || message.peer >= comm->size) return refuse(ncclInvalidUsage, "The peer is invalid.");
  require(group_depth > 0 && type == ncclUint8, "the stand-in serves only messages of bytes, in a group");
  require(is_on_device(message.bytes), "a message's memory isn't the device's");
  in_group = comm;
  comm->messages.push_back(message);
  ++tally("messages");
  if (!comm->peers.insert(message.peer).second) return ncclSuccess;
  if (!reserve(480 * mebibyte)) return refuse(ncclUnhandledCudaError, "Cuda failure 'out of memory'.");
  comm->reserved_bytes += 480 * mebibyte;
  return ncclSuccess;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return std::array{"no error", "unhandled cuda error", "invalid usage", "remote process exited", "in progress"}.at(
      result);
}

const char* ncclGetLastError(ncclComm_t /*ranks*/) { return last_error.c_str(); }

ncclResult_t ncclGetVersion(int* version) {
  *version = static_cast<int>(setting("NCCL_VERSION", 23203));
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  int own = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  std::memcpy(id->internal, &own, sizeof own);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* ranks, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  const auto lock = enter();
  require(config->blocking == 0, "a communicator blocks, so a dead peer would hang the host");
  int first = 0;
  std::memcpy(&first, id.internal, sizeof first);
  ncclComm_t comm = *ranks = new ncclComm{join(first, size, rank), rank, size};
  comm->has_unlike_gpus = !is_same_on_all(*comm, own_gpu().capability);
  ++tally("communicators");
  ncclResult_t result = take_a_sixth(comm);
  if (variable("NCCL_RUNTIME_CONNECT") == "0")
    for (const Kind kind : {Kind::all_gather, Kind::broadcast, Kind::reduce_scatter, Kind::reduce, Kind::all_reduce})
      if (result == ncclSuccess) result = connect(comm, kind);
  return result == ncclSuccess ? start_working(comm) : result;
}

// After PEER_DIES_AFTER groups, every communicator reports that a peer has gone.
ncclResult_t ncclCommGetAsyncError(ncclComm_t ranks, ncclResult_t* state) {
  static const int64_t most_groups = setting("PEER_DIES_AFTER", INT64_MAX);
  const auto lock = enter();
  if (ranks->polls_left > 0) --ranks->polls_left;
  if (ranks->polls_left == 0)
    for (const Call& call : std::exchange(ranks->pending, {}))
      enqueue(call.stream, [ranks, call] { run(*ranks, call); });
  if (ranks->polls_left == 0 && !ranks->messages.empty()) {
    const std::vector<Message> messages = std::exchange(ranks->messages, {});
    enqueue(messages.front().stream, [ranks, messages] { run(*ranks, messages); });
  }
  *state = ranks->polls_left > 0 ? ncclInProgress : ncclSuccess;
  if (tally("groups of collectives") > most_groups) *state = refuse(ncclRemoteError, "The connection was closed.");
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t ranks) {
  cudaDeviceSynchronize();
  ranks->is_finalized = true;
  return start_working(ranks);
}

ncclResult_t ncclCommDestroy(ncclComm_t ranks) {
  const auto lock = enter();
  require(ranks->is_finalized && ranks->polls_left == 0, "a communicator is destroyed while it is at work");
  reserve(-ranks->reserved_bytes);
  MPI_Comm_free(&ranks->ranks);
  delete ranks;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const auto lock = enter();
  if (group_depth == 0) return refuse(ncclInvalidUsage, "No group was started.");
  if (--group_depth > 0 || in_group == nullptr) return ncclSuccess;
  ncclComm_t comm = std::exchange(in_group, nullptr);
  ++tally("groups of collectives");
  // NCCL's own batches differ only from 21 broadcasts on. Two are enough here, so that two ranks can show it.
  const auto broadcasts =
      std::ranges::count(comm->pending, Kind::broadcast, [](const Call& it) { return it.signature.kind; });
  require(broadcasts < 2 || !comm->has_unlike_gpus || variable("NCCL_ALLGATHERV_ENABLE") == "0",
          "unlike GPUs would cut a group of broadcasts into unlike batches");
  return start_working(comm);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t ranks,
                           cudaStream_t stream) {
  return add(ranks, {Kind::all_gather, static_cast<int64_t>(count), type, 0}, from, to, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t ranks,
                           cudaStream_t stream) {
  return add(ranks, {Kind::broadcast, static_cast<int64_t>(count), type, root}, from, to, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*operation*/,
                               ncclComm_t ranks, cudaStream_t stream) {
  return add(ranks, {Kind::reduce_scatter, static_cast<int64_t>(count), type, 0}, from, to, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*operation*/,
                        int root, ncclComm_t ranks, cudaStream_t stream) {
  return add(ranks, {Kind::reduce, static_cast<int64_t>(count), type, root}, from, to, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t ranks,
                      cudaStream_t stream) {
  return add(ranks, {peer, true, {static_cast<std::byte*>(const_cast<void*>(from)), count}, stream}, type);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t ranks, cudaStream_t stream) {
  return add(ranks, {peer, false, {static_cast<std::byte*>(to), count}, stream}, type);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*operation*/,
                           ncclComm_t ranks, cudaStream_t stream) {
  return add(ranks, {Kind::all_reduce, static_cast<int64_t>(count), type, 0}, from, to, stream);
}
