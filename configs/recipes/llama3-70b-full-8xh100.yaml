# This job fits only if part of the state stays on the GPUs and part goes to the host.
base_model: shapes/llama-3.1-70b
sequence_len: 4096
sample_packing: true
global_batch_size: 64
cluster:
  nodes:
    - {count: 1, gpus: 8, gpu: h100-80gb, host_memory: 1024GiB}
