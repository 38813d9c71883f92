# DeepSpeed's ALST publishes 3.7 million tokens for this model and node.
base_model: shapes/llama-3.1-8b
sequence_len: 4194304
sample_packing: true
global_batch_size: 1
cluster:
  nodes:
    - {count: 1, gpus: 8, gpu: h100-80gb, host_memory: 2048GiB}
