#pragma once

#include <cstdint>

// Sizes that the memory plan counts on, and that the trainer must therefore keep to.
namespace ballast {

constexpr int64_t buffer_alignment = 256;
constexpr int64_t page_bytes = 4096;                 // direct I/O moves whole pages, between addresses that start one
constexpr int64_t staging_bytes = int64_t{4} << 20;  // loading and saving move this much at a time
constexpr int64_t cpu_attention_block = 192;         // a CPU thread holds the scores of this many queries at once

// GPU memory that is taken outside the trainer's own allocation.
constexpr int64_t cuda_context_bytes = int64_t{640} << 20;
constexpr int64_t blas_workspace_bytes = int64_t{32} << 20;
constexpr int64_t kernel_scratch_bytes = int64_t{16} << 20;
constexpr int64_t cudnn_bytes = int64_t{256} << 20;  // for cuDNN's handle and code
// What the plan counts for NCCL's communicator of all the ranks, and for that of a node's ranks, unless they are
// measured to take more.
constexpr int64_t least_nccl_bytes = int64_t{1024} << 20;
constexpr int64_t least_node_nccl_bytes = int64_t{512} << 20;
// What NCCL's sends and receives take for each peer in a group of ranks that share rows (context parallelism). That is
// 32 channels of about 15 MiB, as NCCL's users report for eight H100s. Peers on other nodes share their buffers, so at
// most eight peers count.
constexpr int64_t nccl_peer_bytes = int64_t{512} << 20;
constexpr int64_t most_nccl_peers = 8;

// Tensor cores are fast only on matrices whose rows are a multiple of this many numbers.
constexpr int64_t product_alignment = 8;

// The size of the buffer on which the ranks check that their collective calls work. NCCL's start and `ballast doctor`
// use the large size.
constexpr int64_t probe_bytes(int64_t ranks) { return 3 * ranks * int64_t{sizeof(float)}; }
constexpr int64_t large_probe_bytes = int64_t{24} << 20;

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }
constexpr int64_t round_up(int64_t total, int64_t part) { return divide_up(total, part) * part; }

}  // namespace ballast
