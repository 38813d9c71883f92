#pragma once

#include <cstdint>

// Sizes that the plan counts, and that the code which runs it must keep to.
namespace ballast {

constexpr int64_t buffer_alignment = 256;
constexpr int64_t page_bytes = 4096;                 // direct I/O moves whole pages, between addresses that start one
constexpr int64_t staging_bytes = int64_t{4} << 20;  // loading and saving move this much at a time
constexpr int64_t cpu_attention_block = 192;         // queries whose scores a thread holds at once

// On a GPU, outside the arena.
constexpr int64_t cuda_context_bytes = int64_t{640} << 20;
constexpr int64_t blas_workspace_bytes = int64_t{32} << 20;
constexpr int64_t kernel_scratch_bytes = int64_t{16} << 20;
constexpr int64_t cudnn_bytes = int64_t{256} << 20;  // its handle and its code
// What the plan counts for NCCL's communicator of all the ranks, and for that of a node's, unless they take more.
constexpr int64_t least_nccl_bytes = int64_t{1024} << 20;
constexpr int64_t least_node_nccl_bytes = int64_t{512} << 20;
// What NCCL's sends and receives take for each peer in a group that shares rows: 32 channels of about 15 MiB, as its
// users report of eight H100s. Peers on other nodes share their buffers, so at most eight count.
constexpr int64_t nccl_peer_bytes = int64_t{512} << 20;
constexpr int64_t most_nccl_peers = 8;

// Tensor cores are fast only on matrices whose rows are a multiple of this many numbers.
constexpr int64_t product_alignment = 8;

// For the check of the collectives. The large one is for `ballast doctor`, and for NCCL's start.
constexpr int64_t probe_bytes(int64_t ranks) { return 3 * ranks * int64_t{sizeof(float)}; }
constexpr int64_t large_probe_bytes = int64_t{24} << 20;

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }
constexpr int64_t round_up(int64_t total, int64_t part) { return divide_up(total, part) * part; }

}  // namespace ballast
