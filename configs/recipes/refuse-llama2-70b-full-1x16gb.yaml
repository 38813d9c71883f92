# This job can't fit. `ballast plan` says by how much, and what would.
base_model: shapes/llama-2-70b
sequence_len: 2048
sample_packing: true
global_batch_size: 8
cluster:
  nodes:
    - {count: 1, gpus: 1, gpu: v100-16gb, host_memory: 64GiB}
