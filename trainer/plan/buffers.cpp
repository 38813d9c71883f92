#include "trainer/plan/buffers.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/shard_writer.h"
#include "trainer/plan/attention_scratch.h"

namespace ballast {
namespace {

constexpr int64_t mebibyte = int64_t{1} << 20;
constexpr int64_t float_bytes = sizeof(float);

AttentionShape attention_shape(const Job& job, int rank, const DeclaredAttention& it) {
  return {it.heads,
          it.key_heads,
          it.head_size,
          job.compute_type(rank),
          job.hardware.ranks[rank].processor->capability,
          job.config.deterministic};
}

// The largest `size` of any attention that goes through the kernel.
int64_t most_for_attention(const Job& job, const auto& size) {
  int64_t most = 0;
  for (const Declared& part : job.model.parts())
    for (const DeclaredAttention& it : part.attentions) most = std::max(most, it.uses_kernel ? size(it) : 0);
  return most;
}

// For as many whole rows as keep a GPU busy. A micro-batch of more, or of many short samples, takes several calls.
int64_t gpu_attention_bytes(const Job& job, int rank, const RowShare& share, int64_t micro_batch_rows) {
  const int64_t length = job.config.data.sequence_len;
  const int64_t rows = std::clamp<int64_t>(8192 / length, 1, micro_batch_rows * job.config.data.row_tokens() / length);
  const auto bytes_of = [&](const DeclaredAttention& it) {
    return attention_scratch_bytes(attention_shape(job, rank, it), {rows * length, rows, length});
  };
  if (share.ranks == 1) return most_for_attention(job, bytes_of);
  int64_t most = 0;
  for (const RowShare::Heads& it : share.attentions)
    if (it.queries > 0) most = std::max(most, bytes_of({it.queries, it.keys, it.size}));
  return most;
}

// The elements of the largest matrix of a block, if the rank converts any matrix before use. The head takes turns.
int64_t largest_to_expand(const Job& job, int rank) {
  const auto expands = [&](const Segment& segment) {
    return job.expands(segment.format, rank) &&
           std::ranges::any_of(segment.tensors, [](const Tensor& it) { return it.shape.size() > 1; });
  };
  return std::ranges::any_of(job.parameters.segments, expands) ? job.parameters.largest_expanded : 0;
}

void add_layers_buffers(BufferList& list, const Job& job, const Settings& settings, int64_t wave,
                        ActivationBuffers& it) {
  const size_t head = job.model.parts().size() - 1;
  int64_t saved = 0;
  int64_t recomputed = 0;
  int64_t scratch = 0;
  int64_t cached = 0;
  for (size_t part = 0; part < head; ++part) {
    const BufferLayout layout = layout_of(job, settings, part, it.sizes);
    if (is_recomputed(settings, part)) {
      recomputed = std::max(recomputed, layout.saved_bytes());
    } else {
      saved += wave * layout.saved_bytes();
    }
    scratch = std::max(scratch, layout.scratch_bytes());
    cached += layout.cached_bytes();
  }
  if (cached > 0) it.cached = list.add("cached keys and values", Place::device, cached);
  it.saved = list.add("block activations", Place::device, saved);
  it.recomputed = list.add("block activations", Place::device, recomputed);
  // The head works in the same scratch memory as the blocks. What its chunks need is listed as the loss's.
  scratch = std::max(scratch, layout_of(job, settings, head, it.sizes).scratch_bytes());
  const BufferSizes only_chunks{.chunk = it.sizes.chunk, .compute_type = it.sizes.compute_type};
  const int64_t loss = layout_of(job, settings, head, only_chunks).scratch_bytes();
  it.scratch = list.add("block workspace", Place::device, scratch - loss);
  it.scratch.bytes += list.add("loss", Place::device, loss).bytes;
}

void add_block_inputs(BufferList& list, const Job& job, Offload offload, ActivationBuffers& it) {
  const auto add = [&](Place place, int64_t blocks) {
    return list.add("block inputs", place, it.hidden.bytes, blocks * it.hidden.count);
  };
  it.block_inputs = {add(Place::disk, offload.disk), add(Place::pinned, offload.host),
                     add(Place::device, job.model.layers() - offload.units())};
  it.passing_inputs = list.add("block inputs", Place::device, it.hidden.bytes, offload.units() > 0 ? 2 : 0);
  it.input_windows = list.add_pages("windows on the disk", it.hidden.bytes, offload.disk > 0 ? 2 : 0);
}

void add_shared_rows(BufferList& list, const Job& job, const RowShare& share, int64_t micro_batch_rows,
                     ActivationBuffers& it) {
  const NumberType type = it.sizes.compute_type;
  int64_t whole = 0;
  int64_t packed = 0;
  for (const RowShare::Heads& heads : share.attentions) {
    const auto sizes = whole_heads_bytes(heads, micro_batch_rows * job.config.data.row_tokens(), type);
    whole = std::max(whole, std::accumulate(sizes.begin(), sizes.end(), int64_t{0}));
    // Each rank's part starts on an aligned address. A head's logarithm is one float.
    packed = std::max(packed, it.sizes.tokens * heads.widest_turn * std::max(heads.size * size_of(type), float_bytes) +
                                  share.ranks * buffer_alignment);
  }
  it.whole_heads = list.add("heads of shared rows", Place::device, whole);
  it.packed_heads = list.add("heads of shared rows", Place::device, packed);
  if (it.row_shares.bytes > 0)
    it.members_shares =
        list.add("tokens", Place::device, micro_batch_rows * 2 * job.model.experts() * float_bytes, share.ranks);
}

ActivationBuffers add_activations(BufferList& list, const Job& job, const Settings& settings, int rank,
                                  const RowShare& share, const Workload& workload) {
  const bool on_cpu = job.hardware.kind == DeviceKind::cpu;
  ActivationBuffers it;
  it.totals = list.add("tokens", Place::device, (job.config.data.preference ? 4 : 2) * int64_t{sizeof(double)});
  if (workload.rows == 0) return it;

  const int64_t length = job.config.data.sequence_len;
  const int64_t tokens = share.most_tokens(workload.micro_batch_rows * job.config.data.row_tokens());
  const int64_t tile = std::min(tokens, settings.mlp_tile_tokens);
  it.sizes = {tokens, tile, std::min<int64_t>(tile, on_cpu ? 256 : 1024), job.compute_type(rank),
              job.inference ? job.inference->cache_slots : 0};
  const int64_t wave = workload.wave_size;
  const int64_t number_bytes = size_of(it.sizes.compute_type);

  it.token_staging = list.add("tokens", Place::pinned, token_arrays(job) * tokens * int64_t{sizeof(int32_t)}, wave);
  it.token_data = list.add("tokens", Place::device, it.token_staging.bytes, wave);
  if (job.config.data.preference)
    for (Buffer* buffer : {&it.label_losses, &it.label_weights})
      *buffer = list.add("tokens", Place::device, tokens * float_bytes, wave);
  for (const Rotary& rotary : job.model.rotaries())
    it.rotary_tables.push_back(
        list.add("rotary table", Place::device, rotary.table_rows(length) * rotary.table_columns() * float_bytes));
  it.hidden = list.add("hidden states", Place::device, tokens * job.model.hidden_size() * number_bytes, wave);
  for (const CarriedBuffer& carried : job.model.carried())
    it.carried.push_back(list.add("hidden states", Place::device, tokens * carried.columns * number_bytes, wave));
  const int64_t each_expert = job.model.experts() * float_bytes;
  it.expert_loads = list.add("tokens", Place::device, job.model.layers() * each_expert);
  if (job.model.design().balance_weight > 0)
    it.row_shares = list.add("tokens", Place::device, job.global_batch_size() * 2 * each_expert);
  if (!job.inference) add_block_inputs(list, job, settings.offload_activations, it);
  if (share.ranks > 1) add_shared_rows(list, job, share, workload.micro_batch_rows, it);
  add_layers_buffers(list, job, settings, wave, it);
  if (!on_cpu)
    it.attention_workspace =
        list.add("attention scratch", Place::device, gpu_attention_bytes(job, rank, share, workload.micro_batch_rows));
  it.expanded_weights = list.add("expanded weights", Place::device, largest_to_expand(job, rank) * number_bytes);
  return it;
}

// Bytes on a disk may start and end within a page, and both of those pages pass through the buffer too.
Buffer add_staging(BufferList& list) {
  if (list.total_bytes(Place::disk) == 0) return list.add("loading and saving", Place::pinned, staging_bytes);
  return list.add_pages("loading and saving", staging_bytes + page_bytes);
}

void add_allowances(BufferList& list, const Job& job, const Settings& settings, int rank, const ShardGroups& groups,
                    const RowShare& share) {
  list.allow("loading and saving", Place::host, checkpoint::shard_writer_bytes(saved_arrays(job)));
  if (job.hardware.kind == DeviceKind::cuda) {
    list.allow("CUDA context", Place::device, cuda_context_bytes);
    list.allow("cuBLAS and kernels", Place::device, blas_workspace_bytes + kernel_scratch_bytes + 144 * mebibyte);
    if (settings.room_for_cudnn && cudnn_attention(job, rank) != nullptr)
      list.allow("cuDNN", Place::device, cudnn_bytes);
    const int ranks = job.hardware.rank_count();
    const NcclBytes& measured = job.hardware.ranks[rank].nccl;
    if (ranks > 1) list.allow("NCCL", Place::device, std::max(least_nccl_bytes, measured.all));
    if (groups.trainable.size() > 1 && groups.trainable.size() < ranks)
      list.allow("NCCL", Place::device, std::max(least_node_nccl_bytes, measured.node));
    list.allow("NCCL", Place::device, std::min(share.ranks - 1, most_nccl_peers) * nccl_peer_bytes);
    list.allow("process and libraries", Place::host, 2048 * mebibyte);
    return;
  }
  list.allow("process and libraries", Place::host, BALLAST_PROCESS_MEBIBYTES * mebibyte);
  const int64_t head_size = most_for_attention(job, [](const DeclaredAttention& it) { return it.head_size; });
  const int64_t attention = job.config.data.sequence_len * (4 * head_size + 2 * cpu_attention_block);
  list.allow("CPU kernels", Place::host, job.hardware.ranks[rank].threads * (attention * float_bytes + 6 * mebibyte));
}

}  // namespace

int64_t saved_arrays(const Job& job) {
  int64_t arrays = 0;
  for (const Segment& segment : job.parameters.segments)
    arrays += segment.trainable ? 5 * std::ssize(segment.tensors) : 0;
  return arrays;
}

const DeclaredAttention* cudnn_attention(const Job& job, int rank) {
  if (job.hardware.kind != DeviceKind::cuda) return nullptr;
  for (const Declared& part : job.model.parts())
    for (const DeclaredAttention& it : part.attentions)
      if (it.uses_kernel && !it.window && attention_shape(job, rank, it).suits_cudnn()) return &it;
  return nullptr;
}

BufferLayout layout_of(const Job& job, const Settings& settings, size_t part, BufferSizes sizes) {
  return {job.model.parts()[part], job.parameters.parts[part].adapters, sizes, is_recomputed(settings, part)};
}

std::array<int64_t, 9> whole_heads_bytes(const RowShare::Heads& heads, int64_t tokens, NumberType type) {
  const int64_t wide = round_up(tokens * heads.queries * heads.size * size_of(type), buffer_alignment);
  const int64_t narrow = round_up(tokens * heads.keys * heads.size * size_of(type), buffer_alignment);
  return {wide, wide, wide, wide, narrow, narrow, narrow, narrow, tokens * heads.queries * float_bytes};
}

RankBuffers::RankBuffers(const Job& job, const Settings& settings, int rank, const ShardGroups& groups,
                         const RowShare& row_share, const Workload& workload)
    : state(add_state(list, job, settings, groups)),
      activations(add_activations(list, job, settings, rank, row_share, workload)),
      staging(add_staging(list)),
      network_staging(list.add("network", Place::host, job.hardware.rank_count() > 1 ? staging_bytes : 0)),
      probe(list.add("network", Place::device,
                     job.hardware.rank_count() > 1 ? probe_bytes(job.hardware.rank_count()) : 0)),
      device_is_host(job.hardware.kind != DeviceKind::cuda) {
  const bool trains_on_gpu = job.hardware.kind != DeviceKind::cpu && state.on_device.squares.bytes > 0;
  const bool trains_on_disk = state.chunk_elements > 0;
  if (trains_on_gpu || trains_on_disk) save_staging = add_staging(list);
  if (trains_on_gpu && settings.offload_optimizer.disk == 0 && settings.snapshot_to_host)
    snapshot = list.add("snapshot for saving", Place::host, state.saved_bytes());
  add_allowances(list, job, settings, rank, groups, row_share);
}

int64_t RankBuffers::host_bytes() const {
  return list.total_bytes(Place::pinned) + list.total_bytes(Place::host) + (device_is_host ? device_bytes() : 0);
}

}  // namespace ballast
