# A row is too long for one GPU.
base_model: shapes/llama-3.1-70b
adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true
sequence_len: 131072
sample_packing: true
global_batch_size: 8
cluster:
  nodes:
    - {count: 1, gpus: 8, gpu: h100-80gb, host_memory: 1024GiB}
